"""What happens to the gradients between the last backward pass and the optimizer's step."""

from typing import Iterable, Optional

import torch
from torch import Tensor

from allennlp_finetune.shards import shard_of
from allennlp_finetune.training.optimizer import inner_optimizers
from allennlp_finetune.transfer import Number
from allennlp_finetune.traversal import weights_in


def gradient_values(model: torch.nn.Module) -> list[Tensor]:
    """This worker's part of every gradient, as a dense tensor that can be scaled in place."""
    values = []
    for parameter in weights_in(model):
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            values.append(parameter.grad._values())
        elif parameter.grad is not None:
            values.append(shard_of(parameter.grad))
    return values


def squared_norm(values: list[Tensor]) -> Number:
    if values and values[0].is_cuda:
        norms = torch._foreach_norm(values)
        return torch.stack([norm.double() for norm in norms]).square().sum()
    # BLAS is faster here than `norm`, and loses less over millions of elements.
    flat = (value.reshape(-1).float() for value in values)
    return sum(float(torch.dot(value, value)) for value in flat)


def total_norm(values: list[Tensor]) -> float:
    return float(squared_norm(values)) ** 0.5


def scale(values: list[Tensor], factor: float) -> None:
    if factor != 1 and values:
        torch._foreach_mul_(values, factor)


def add_penalty(model: torch.nn.Module, penalty: Tensor) -> None:
    """Add the regulariser's gradient once, outside DDP and the batches' weights."""
    if penalty.requires_grad:
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(penalty, trainable, allow_unused=True)
        for parameter, gradient in zip(trainable, gradients):
            if gradient is not None:
                parameter.grad = gradient + (0 if parameter.grad is None else parameter.grad)


def fuse_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Switch torch's Adam and AdamW to their one-pass kernel. True if `optimizer` is now one."""
    fused = []
    for inner in inner_optimizers(optimizer):
        steps_as_adam = type(inner).__module__ == "allennlp.training.optimizers" and isinstance(
            inner, (torch.optim.Adam, torch.optim.AdamW)
        )
        weights = [weight for group in inner.param_groups for weight in group["params"]]
        # The kernel came to CPUs last, together with that of Adagrad.
        if (
            steps_as_adam
            and hasattr(torch, "_fused_adagrad_")
            and all(w.device.type in ("cpu", "cuda") and w.dtype == torch.float32 for w in weights)
            and all(w.is_contiguous() for w in weights)
        ):
            for group in inner.param_groups:
                group.update(fused=True, foreach=False)
            fused.append(inner)
    return fused == [optimizer]


def first_non_finite(named: Iterable[tuple[str, Optional[Tensor]]]) -> Optional[str]:
    for name, tensor in named:
        if tensor is not None and tensor.is_floating_point():
            values = tensor.coalesce()._values() if tensor.is_sparse else shard_of(tensor.detach())
            if values.numel() and not all(torch.isfinite(end) for end in torch.aminmax(values)):
                return name
    return None
