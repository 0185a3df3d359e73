"""Faster forms of the same mathematics. None changes a weight's name or the model's config."""

import ctypes
import platform
from typing import Any

import torch

from allennlp_finetune.modeling.speedups.attention import use_cheap_attention_dropout
from allennlp_finetune.modeling.speedups.dropout import CheapDropout

# Each of these spells out the tanh form of GELU in eight operations.
_SPELLED_OUT_GELUS = ("NewGELUActivation", "FastGELUActivation")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, where it would unmap them and fault each page in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def speed_up(transformer: Any) -> None:
    """Swap in the faster parts. Those that pay only on a CPU check the device at each call."""
    for parent in list(transformer.modules()):
        for name, child in list(parent._modules.items()):
            if type(child).__name__ in _SPELLED_OUT_GELUS:
                setattr(parent, name, torch.nn.GELU(approximate="tanh"))
            elif type(child) is torch.nn.Dropout:
                setattr(parent, name, CheapDropout(child.p).train(child.training))
    use_cheap_attention_dropout(transformer)
    # Kept blocks fragment the heap, and whoever recomputes activations is short of memory.
    if transformer.device.type == "cpu" and not transformer.is_gradient_checkpointing:
        keep_freed_memory()
