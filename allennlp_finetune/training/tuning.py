"""The `finetune` trainer's `precision` and `speedups`."""

import torch
from allennlp.common.checks import ConfigurationError
from transformers import PreTrainedModel

from allennlp_finetune.modeling.base import TransformerModel
from allennlp_finetune.modeling.speedups import speed_up
from allennlp_finetune.planning.structure import find_transformers
from allennlp_finetune.training.loop.gradients import fuse_adam

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_bf16(gpu: torch.device) -> bool:
    """In its hardware. torch would also count an emulation, which is slower than fp32."""
    with torch.cuda.device(gpu):
        try:
            return torch.cuda.is_bf16_supported(including_emulation=False)
        except TypeError:  # a torch that has no emulation
            return torch.cuda.is_bf16_supported()


def check_precision(precision: str, model: torch.nn.Module, use_amp: bool) -> None:
    if use_amp and precision != "fp16":
        raise ConfigurationError(
            f"'use_amp' means fp16, but 'precision' is '{precision}'. Remove 'use_amp'."
        )
    gpu = next((weight.device for weight in model.parameters() if weight.is_cuda), None)
    if precision == "fp16" and gpu is None:
        raise ConfigurationError("'precision' is 'fp16', which needs a GPU. On a CPU use 'bf16'.")
    if precision == "bf16" and gpu is not None and not has_bf16(gpu):
        raise ConfigurationError("'precision' is 'bf16', which this GPU lacks. Use 'fp16'.")


def _our_models(model: torch.nn.Module) -> list[TransformerModel]:
    return [module for module in model.modules() if isinstance(module, TransformerModel)]


def allows_speedups(model: torch.nn.Module) -> bool:
    return all(ours.speedups for ours in _our_models(model))


def sped_up_transformers(model: torch.nn.Module, has_speedups: bool) -> list[PreTrainedModel]:
    """Under a trainer without speed-ups, those of our models, which bring their own."""
    if has_speedups:
        return list(find_transformers(model).values())
    return [ours.transformer for ours in _our_models(model) if ours.speedups]


def tune(model: torch.nn.Module, optimizer: torch.optim.Optimizer, speedups: bool) -> bool:
    """Apply every speed-up, or turn them all off. True if Adam is fused."""
    if not speedups:
        for ours in _our_models(model):
            ours.speedups = False
        return False
    for transformer in find_transformers(model).values():
        speed_up(transformer)
    return fuse_adam(optimizer)
