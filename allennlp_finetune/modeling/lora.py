"""Low-rank adapters, through peft."""

import dataclasses
import warnings
from typing import Any, Mapping

from allennlp.common.checks import ConfigurationError

from allennlp_finetune.modeling.objectives import OBJECTIVES
from allennlp_finetune.registration import require, suggestion


def add_lora(transformer: Any, options: Any, objective: str) -> Any:
    """Put adapters into `transformer` itself, freeze the rest, and return peft's handle on it."""
    require(isinstance(options, Mapping), "lora", options, "a dict of options, such as {r: 8}")
    try:
        import peft
    except ImportError as error:
        raise ConfigurationError(
            f"'lora' needs peft and a current transformers ({error}). "
            "Install it with: pip install peft"
        ) from None
    known = [field.name for field in dataclasses.fields(peft.LoraConfig)]
    for key in options:
        if key not in known:
            raise ConfigurationError(
                f"'lora' sets '{key}', which is no option of peft's LoraConfig."
                f"{suggestion(key, known)} The options are: {', '.join(known)}."
            )
    defaults = OBJECTIVES[objective].lora_defaults
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out is set to")  # peft corrects it itself
            return peft.get_peft_model(transformer, peft.LoraConfig(**{**defaults, **options}))
    except (ValueError, TypeError) as error:
        linear = {
            name.rpartition(".")[2]
            for name, module in transformer.named_modules()
            if type(module).__name__ in ("Linear", "Conv1D")
        }
        raise ConfigurationError(
            f"'lora' is {dict(options)}, which peft refuses: {error} 'target_modules' can be "
            f'"all-linear", or a list of: {", ".join(sorted(linear))}.'
        ) from error
