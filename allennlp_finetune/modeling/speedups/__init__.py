"""Faster forms of the same mathematics. None changes a weight's name or the model's config."""

import ctypes
import platform
from typing import Any

import torch

from allennlp_finetune.modeling.loading import is_checkpointing
from allennlp_finetune.modeling.speedups.attention import use_block_attention
from allennlp_finetune.modeling.speedups.dropout import CheapDropout
from allennlp_finetune.modeling.speedups.gelu import TanhGelu
from allennlp_finetune.modeling.speedups.t5_layers import use_lean_layers
from allennlp_finetune.shards import is_sharded

_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation", "GELUTanh", "PytorchGELUTanh")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# Reuse large blocks, where glibc would unmap them and fault each page in again.
_FAST_ALLOCATOR = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
# Give every tensor's memory back at once, so that the heap does not fragment.
_LEAN_ALLOCATOR = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**20}


def _tune_allocator(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in settings.items():
            ctypes.CDLL(None).mallopt(option, value)


def speed_up(transformer: Any) -> None:
    """Swap in the faster parts. Those that pay only on a CPU check the device at each call."""
    for parent in list(transformer.modules()):
        for name, child in list(parent._modules.items()):
            if type(child).__name__ in _TANH_GELUS:
                setattr(parent, name, TanhGelu())
            elif type(child) is torch.nn.Dropout:
                setattr(parent, name, CheapDropout(child.p).train(child.training))
    use_lean_layers(transformer)
    use_block_attention(transformer)
    if transformer.device.type == "cpu":
        # Whoever recomputes activations or shards weights is short of memory, not of time.
        is_lean = is_checkpointing(transformer) or is_sharded(transformer)
        _tune_allocator(_LEAN_ALLOCATOR if is_lean else _FAST_ALLOCATOR)
