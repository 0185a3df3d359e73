"""Tries an export before training, so that one which cannot work is refused at once."""

import re
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

import torch
from allennlp.common.checks import ConfigurationError

from allennlp_finetune.atomic import staged
from allennlp_finetune.exporting.companions import Training
from allennlp_finetune.exporting.exportable import Exportable
from allennlp_finetune.exporting.folder import write
from allennlp_finetune.exporting.verifying import SavedModelError


@contextmanager
def _as_if_trained(weights: list[torch.nn.Parameter]) -> Iterator[None]:
    """A new adapter changes nothing, so any way of losing it would pass."""
    kept = [weight.detach().to("cpu", copy=True) for weight in weights]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in weights:
            weight.data += 0.01 * torch.randn(weight.shape, generator=generator).to(weight)
        yield
    finally:
        for weight, values in zip(weights, kept):
            weight.data.copy_(values)


def rehearse(exportable: Exportable, directory: Path, adapter: bool, training: Training) -> None:
    directory.parent.mkdir(parents=True, exist_ok=True)
    with staged(directory) as partial, _as_if_trained(exportable.adapter_weights):
        try:
            write(exportable, partial, adapter, training, verify=True)
        except SavedModelError as error:
            if adapter:
                fix = (
                    "An adapter cannot carry every change to its base, such as those of some "
                    "'init_lora_weights', of an 'initializer', or of 'added_tokens' under an "
                    "adapted embedding. Remove 'adapter_only' for a merged export."
                )
            elif exportable.adapted is not None:
                fix = "Change 'lora', or set 'adapter_only'."
            else:
                fix = "Remove the callback 'export_transformer', and use the archive."
            cause = re.sub(r"\.$", "", error.message)
            raise ConfigurationError(
                f"This model cannot be exported. In a trial before training, {cause}. {fix}"
            ) from error
