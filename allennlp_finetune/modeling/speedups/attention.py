"""Attention with dropout for CPUs, where dropout takes torch off its fused kernel."""

import functools
from typing import Any, Optional

import torch
import transformers
from torch import Tensor

from allennlp_finetune.modeling.speedups.dropout import draw_mask, is_representable

# A block of causal queries needs only the keys up to its own end.
QUERY_BLOCK = 128


class _DropAndMix(torch.autograd.Function):
    """dropout(weights) @ values, which keeps a byte mask in place of the dropped weights."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, values: Tensor, probability: float) -> Tensor:
        keep, ctx.scale = draw_mask(weights.shape, probability)
        ctx.save_for_backward(weights, values, keep)
        return ((weights * keep) @ values).mul_(ctx.scale)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, values, keep = ctx.saved_tensors
        incoming, keep = incoming * ctx.scale, keep.to(weights.dtype)
        for_weights = (incoming @ values.transpose(-1, -2)).mul_(keep)
        return for_weights, keep.mul_(weights).transpose(-1, -2) @ incoming, None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Optional[Tensor],
    is_causal: bool,
    probability: float,
    scale: float,
) -> Tensor:
    """Tensors are (batch, heads, length, width); the result is (batch, length, heads, width)."""
    length = query.size(2)
    if is_causal:
        mask = torch.ones(length, length, dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(query.dtype).min)
    query, key, value = (query * scale).contiguous(), key.contiguous(), value.contiguous()
    block = QUERY_BLOCK if is_causal else length
    mixed = []
    for start, queries in zip(range(0, length, block), query.split(block, dim=2)):
        stop = start + block
        scores = queries @ key[:, :, :stop].transpose(-1, -2)
        if mask is not None:
            scores += mask[..., start:stop, :stop]
        result = _DropAndMix.apply(scores.softmax(-1), value[:, :, :stop], probability)
        mixed.append(result.transpose(1, 2))
    return torch.cat(mixed, dim=1)


def _attention(
    sdpa: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Optional[Tensor],
    *args: Any,
    **options: Any,
) -> Any:
    is_plain = (
        not args
        and query.shape == key.shape
        and all(options.get(name) is None for name in ("position_bias", "softcap", "head_mask"))
    )
    if not (
        is_plain
        and getattr(module, "has_cheap_dropout", False)
        and is_representable(options.get("dropout", 0.0))
        and (query.device.type, value.dtype) == ("cpu", torch.float32)
    ):
        return sdpa(module, query, key, value, attention_mask, *args, **options)
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    scale = options.get("scaling") or query.size(-1) ** -0.5
    is_causal = is_causal and attention_mask is None
    return attend(query, key, value, attention_mask, is_causal, options["dropout"], scale), None


def use_cheap_attention_dropout(transformer: Any) -> None:
    """Route this model's "sdpa" attention here. Other models in the process keep torch's."""
    functions = getattr(transformers.modeling_utils, "ALL_ATTENTION_FUNCTIONS", None)
    if functions is None:
        return
    if getattr(functions["sdpa"], "func", None) is not _attention:
        functions["sdpa"] = functools.partial(_attention, functions["sdpa"])
    for module in transformer.modules():
        if "Attention" in type(module).__name__:
            module.has_cheap_dropout = True
