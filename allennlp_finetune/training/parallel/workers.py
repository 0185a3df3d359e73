"""What the workers of a distributed run do together. Each function works in one process too."""

from contextlib import contextmanager
from typing import Any, Iterator, Sequence, TypeVar

import torch
import torch.distributed as dist
from allennlp.common.util import is_distributed
from allennlp.nn.util import distributed_device
from torch.nn.parallel import DistributedDataParallel

_Value = TypeVar("_Value")


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def worker_count() -> int:
    return dist.get_world_size() if is_distributed() else 1


def total(values: Sequence[float]) -> list[float]:
    """Each value summed over the workers."""
    if not is_distributed():
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64, device=distributed_device())
    dist.all_reduce(tensor)
    return tensor.tolist()


def gather(value: _Value) -> list[_Value]:
    """Every worker's value, by rank."""
    if not is_distributed():
        return [value]
    values = [value] * worker_count()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def alone() -> Iterator[None]:
    """Hide the process group, so that metrics and readers act as they do in one process."""
    is_initialized, dist.is_initialized = dist.is_initialized, lambda: False
    try:
        yield
    finally:
        dist.is_initialized = is_initialized


def follow_trainable_set(trainer: Any) -> None:
    """Make DDP average the weights that are trainable now.

    DDP fixes that set when it wraps the model. Freezing later crashes it, and thawing later lets
    the workers drift apart in silence. Restoring its own state makes it build a new reducer.
    """
    ddp = trainer._pytorch_model
    if isinstance(ddp, DistributedDataParallel):
        # BERT's pooler, for one, gets no gradient under the stock embedder.
        ddp.find_unused_parameters = True
        ddp.__setstate__(ddp.__getstate__())


def agree_on_schedule(scheduler: Any) -> None:
    """The host sizes a schedule by each worker's own shard, so uneven ones get different rates."""
    for name in ("total_steps", "num_steps_per_epoch"):
        if is_distributed() and getattr(scheduler, name, None) is not None:
            setattr(scheduler, name, min(gather(getattr(scheduler, name))))


def wait_for_all() -> None:
    if is_distributed():
        dist.barrier()
