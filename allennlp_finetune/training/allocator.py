"""glibc's allocator, set for the time of a training run on a CPU."""

import ctypes
import platform
from contextlib import contextmanager
from typing import Iterator

from transformers import PreTrainedModel

from allennlp_finetune.modeling.loading import is_checkpointing
from allennlp_finetune.shards import is_sharded

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# Reuse large blocks, where glibc would unmap them and fault each page in again.
_FAST = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
# Give every tensor's memory back at once, so that the heap does not fragment.
_LEAN = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**20}
# glibc cannot be told to adapt its thresholds again. These are where it ends up by itself.
_USUAL = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}


def _apply(settings: dict[int, int]) -> None:
    libc = ctypes.CDLL(None)
    for option, value in settings.items():
        libc.mallopt(option, value)
    libc.malloc_trim(0)  # what the work before has freed


@contextmanager
def tuned_for(transformers: list[PreTrainedModel]) -> Iterator[None]:
    on_cpu = [one for one in transformers if one.device.type == "cpu"]
    if not on_cpu or platform.libc_ver()[0] != "glibc":
        yield
        return
    # Whoever recomputes activations or shards weights is short of memory, not of time.
    _apply(_LEAN if any(is_checkpointing(one) or is_sharded(one) for one in on_cpu) else _FAST)
    try:
        yield
    finally:
        _apply(_USUAL)
