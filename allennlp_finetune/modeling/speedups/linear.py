"""Linear layers through oneDNN, on the processors where torch's own BLAS is slow.

torch multiplies fp32 matrices with MKL, which keeps its AVX-512 kernels for Intel's processors.
oneDNN, which torch also ships, uses them on any.
"""

import functools
from contextlib import ExitStack, contextmanager
from typing import Iterator, Optional

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from allennlp_finetune.traversal import modules_in

# Below these, a call of oneDNN costs more than its kernels save.
FEWEST_WEIGHTS, FEWEST_ROWS = 2**17, 32


@functools.cache
def is_onednn_faster() -> bool:
    """By the processor and never by timing, so that a recovered run rounds as the first did."""
    if not hasattr(getattr(torch, "cpu", None), "get_capabilities"):
        return False
    processor = torch.cpu.get_capabilities()
    return (
        str(processor.get("cpu_name")).startswith("AMD")
        and bool(processor.get("avx512_f"))
        and torch.backends.mkl.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def _product(rows: Tensor, weight: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    if torch.is_grad_enabled():  # a second derivative is wanted
        return nn.functional.linear(rows, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, Tensor]
    needs_input_grad: tuple[bool, bool, bool]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, values: Tensor, weight: Tensor, bias: Optional[Tensor]) -> Tensor:
        # A frozen layer under an adapter has no use for its input.
        ctx.save_for_backward(values if ctx.needs_input_grad[1] else None, weight)
        # The result must not be a view, or a later layer could not change it in place.
        return _product(values, weight, bias).detach()

    @staticmethod
    def backward(ctx: _Context, incoming: Tensor) -> tuple[Optional[Tensor], ...]:
        (values, weight), rows = ctx.saved_tensors, incoming.flatten(0, -2)
        wants_values, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            _product(incoming, weight.T) if wants_values else None,
            _product(rows.T, values.flatten(0, -2).T) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )


def _forward(layer: nn.Linear, values: Tensor) -> Tensor:
    is_plain = all(
        one.is_cpu and one.dtype == torch.float32 and one.layout == torch.strided
        for one in (values, layer.weight)
    )
    if is_plain and values.numel() >= FEWEST_ROWS * layer.in_features:
        if not torch.is_autocast_enabled("cpu"):
            return _Linear.apply(values, layer.weight, layer.bias)
    return nn.functional.linear(values, layer.weight, layer.bias)


@contextmanager
def onednn_products(transformer: nn.Module) -> Iterator[None]:
    """Around a forward pass. The layers keep their class, which other libraries go by."""
    with ExitStack() as stack:
        if is_onednn_faster() and torch.backends.mkldnn.enabled:
            for layer in modules_in(transformer):
                if type(layer) is nn.Linear and "forward" not in vars(layer):
                    if layer.in_features * layer.out_features >= FEWEST_WEIGHTS:
                        vars(layer)["forward"] = functools.partial(_forward, layer)
                        stack.callback(vars(layer).pop, "forward")
        yield
