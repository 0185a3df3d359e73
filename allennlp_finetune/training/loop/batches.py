"""Groups a loader's batches into steps, so that every worker runs the same number of passes."""

import itertools
import time
from typing import Iterator, NamedTuple

import torch
from allennlp.data import DataLoader, TensorDict
from allennlp.nn.util import move_to_device

from allennlp_finetune.training.loop.seeding import seed_everything
from allennlp_finetune.training.loop.signals import Stops
from allennlp_finetune.training.parallel import workers


class MicroBatch(NamedTuple):
    """One forward pass. Usually each worker has its own.

    Where the shards are uneven, every worker runs what the longer ones have left, each with a
    share of the weight. Gradients and metrics then count those batches once.

        worker 0 reads   a b c        both run   a|x  b|y  c
        worker 1 reads   x y          share      1    1    1/2
    """

    tensors: TensorDict
    #: Its place among the step's batches on the worker that read it.
    position: int
    #: Which of the shared batches at that position it is, from 1.
    number: int = 1
    is_shared: bool = False

    @property
    def share(self) -> float:
        return 1 / workers.worker_count() if self.is_shared else 1


class Step(NamedTuple):
    batches: list[MicroBatch]
    #: The clock before its batches were read.
    started_at: float


def _even_out(own: list[TensorDict], counts: list[int], device: torch.device) -> list[MicroBatch]:
    even, most = min(counts), max(counts)
    batches = [MicroBatch(tensors, position) for position, tensors in enumerate(own[:even])]
    if even < most:
        leftovers = workers.gather(move_to_device(own[even:], -1))
        for index in range(most - even):
            shared = (left[index] for left in leftovers if index < len(left))
            batches += [
                MicroBatch(move_to_device(tensors, device), even + index, number, is_shared=True)
                for number, tensors in enumerate(shared, 1)
            ]
    return batches


def steps_of(
    loader: DataLoader,
    batches_per_step: int,
    place: tuple[object, ...],
    device: torch.device,
    stops: Stops,
) -> Iterator[Step]:
    """One pass over the loader, in an order that `place` seeds. Every worker must follow it."""
    batches = iter(loader)
    for index in itertools.count():
        started_at = time.perf_counter()
        seed_everything(*place, index, workers.rank())
        own = stops.fetch(itertools.islice(batches, batches_per_step))
        mine = [len(own) * (rank == workers.rank()) for rank in range(workers.worker_count())]
        *counts, stopping = map(int, workers.total([*mine, stops.is_wanted]))
        if stopping:
            stops.stop()
        if not any(counts):
            return
        yield Step(_even_out(own, counts, device), started_at)
