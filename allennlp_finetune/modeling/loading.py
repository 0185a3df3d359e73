"""Builds the Hugging Face model that `transformer_lm` trains."""

import inspect
import logging
from typing import Any

import torch
import transformers
from allennlp.common.checks import ConfigurationError

from allennlp_finetune.modeling.objectives import OBJECTIVES
from allennlp_finetune.pretrained import TokenizerSource, unloadable

logger = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_options(dtype: torch.dtype) -> dict[str, Any]:
    blank = transformers.PretrainedConfig()
    options: dict[str, Any] = {"dtype" if hasattr(blank, "dtype") else "torch_dtype": dtype}
    if hasattr(blank, "_attn_implementation"):
        # The library's best kernel, not the old one that allennlp_compat keeps for old projects.
        options["attn_implementation"] = None
    return options


def _auto_class(config: Any, objective: str) -> Any:
    if type(config) not in OBJECTIVES[objective].known_configs:
        raise ConfigurationError(
            f"'objective' is '{objective}', but transformers has no {objective} language model of "
            f"type {config.model_type}. Leave the key out, or choose another 'model_name'."
        )
    return OBJECTIVES[objective].auto_class


def random_transformer(config: Any, objective: str, dtype: torch.dtype) -> Any:
    return _auto_class(config, objective).from_config(config, **load_options(dtype))


def fit_config_to_tokenizer(config: Any, tokenizer: Any, is_own_tokenizer: bool) -> None:
    """Size a model that starts from scratch for the tokenizer that it will be trained with."""
    if not is_own_tokenizer:
        config.vocab_size = max(config.vocab_size, len(tokenizer))
        return
    config.vocab_size = len(tokenizer)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        setattr(config, name, getattr(tokenizer, name))


def pretrained_transformer(model_name: str, config: Any, objective: str, dtype: torch.dtype) -> Any:
    auto_class = _auto_class(config, objective)
    try:
        transformer, loaded = auto_class.from_pretrained(
            model_name, config=config, output_loading_info=True, **load_options(dtype)
        )
    except OSError as error:
        raise unloadable("model_name", model_name, "weights", error) from error
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise ConfigurationError(
            f"The weights of {model_name!r} do not fit its config. If 'config_overrides' changes "
            "a size, also set from_scratch: true."
        ) from error
    if loaded["missing_keys"]:
        logger.warning(
            f"{model_name} does not hold these weights, which start from random values: "
            + ", ".join(sorted(loaded["missing_keys"]))
        )
    return transformer


def check_same_vocabulary(model_name: str, source: TokenizerSource) -> None:
    try:
        own = TokenizerSource(model_name).load_unchanged()
    except ConfigurationError:
        return  # the checkpoint has no tokenizer, which is what 'tokenizer_name' is for
    if not own.get_vocab().items() <= source.load_unchanged().get_vocab().items():
        raise ConfigurationError(
            f"'tokenizer_name' is {source.name!r}, whose ids mean other tokens than the weights of "
            f"{model_name!r} learned. Set from_scratch: true, or use 'added_tokens' instead."
        )


def embed_new_tokens(transformer: Any, tokenizer: Any, source: TokenizerSource) -> None:
    """Make room for added tokens, and start each at the mean of the pieces that spelled it."""
    if len(tokenizer) > len(transformer.get_input_embeddings().weight):
        transformer.resize_token_embeddings(len(tokenizer))
    if not source.added_tokens:
        return
    before = source.load_unchanged()
    output = transformer.get_output_embeddings()
    tables = {transformer.get_input_embeddings().weight}
    if getattr(output, "out_features", 0) >= len(tokenizer):
        tables.update(output.parameters())
    with torch.no_grad():
        for token in source.added_tokens:
            new_ids = tokenizer.encode(token, add_special_tokens=False)
            pieces = before.encode(token, add_special_tokens=False)
            if len(new_ids) == 1 and new_ids[0] >= len(before) and pieces:
                for table in tables:
                    table[new_ids[0]] = table[pieces].mean(0)


def is_checkpointing(transformer: Any) -> bool:
    """transformers' own property has changed its name, and warns under the old one."""
    return any(getattr(part, "gradient_checkpointing", False) for part in transformer.modules())


def enable_gradient_checkpointing(transformer: Any) -> None:
    if not transformer.supports_gradient_checkpointing:
        raise ConfigurationError(
            f"'gradient_checkpointing' is true, but {type(transformer).__name__} does not support "
            "it. Remove the key, and lower the batch size instead."
        )
    name = "activation" if hasattr(transformer, "activation_checkpointing_enable") else "gradient"
    enable = getattr(transformer, f"{name}_checkpointing_enable")
    key = f"{name}_checkpointing_kwargs"
    if key in inspect.signature(enable).parameters:
        enable(**{key: {"use_reentrant": False}})
        if hasattr(transformer, "_require_grads_hook"):
            # Only the re-entrant kind needs this, and it would run backward through frozen blocks.
            transformer.disable_input_require_grads()
    else:
        enable()
        # The re-entrant kind gives a block no gradient unless its input asks for one.
        transformer.get_input_embeddings().register_forward_hook(_require_gradient)


def _require_gradient(module: Any, inputs: Any, output: torch.Tensor) -> None:
    if torch.is_grad_enabled() and not output.requires_grad:
        output.requires_grad_(True)
