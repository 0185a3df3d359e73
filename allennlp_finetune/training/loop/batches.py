"""Groups a loader's batches into steps, so that every worker runs the same number of passes."""

import itertools
import time
from typing import Iterator, NamedTuple, Optional

import torch
from allennlp.data import DataLoader, TensorDict
from allennlp.nn.util import move_to_device

from allennlp_finetune.training.loop.seeding import seed_everything
from allennlp_finetune.training.loop.signals import Stops
from allennlp_finetune.training.loop.weighting import likely_weight
from allennlp_finetune.training.parallel import workers
from allennlp_finetune.transfer import to_device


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


class Census:
    """What the workers must know of one another before a step: their batches, and who stops."""

    def __init__(self, own: list[TensorDict], stops: Stops) -> None:
        self.own, self._stops = own, stops
        #: The sums of `of_this_worker` over the workers, once they are known.
        self.totals: Optional[list[float]] = None

    def of_this_worker(self) -> list[float]:
        ranks, is_alone = range(workers.worker_count()), workers.worker_count() == 1
        weight = likely_weight(self.own[0]) if self.own and not is_alone else 0
        counts = (len(self.own) * (rank == workers.rank()) for rank in ranks)
        return [self._stops.is_wanted, weight, *counts]


class Step(NamedTuple):
    batches: list[MicroBatch]
    #: The clock before its batches were read.
    started_at: float
    #: Of several workers, about what a batch will weigh.
    likely_weight: Optional[float] = None
    #: Of the step after it. Whoever sums anything over the workers may add this in.
    upcoming: Optional[Census] = None


def _even_out(own: list[TensorDict], counts: list[int], device: torch.device) -> list[MicroBatch]:
    even, most = min(counts), max(counts)
    batches = [MicroBatch(tensors, position) for position, tensors in enumerate(own[:even])]
    if even < most:
        leftovers = workers.gather(move_to_device(own[even:], -1))
        for index in range(most - even):
            shared = (left[index] for left in leftovers if index < len(left))
            batches += [
                MicroBatch(tensors, even + index, number, is_shared=True)
                for number, tensors in enumerate(shared, 1)
            ]
    if device.type == "cpu":
        return batches
    return [batch._replace(tensors=to_device(batch.tensors, device)) for batch in batches]


def _on_host(loader: DataLoader, device: torch.device) -> Iterator[TensorDict]:
    """A step moves its own batches, and keeps the originals for what the host has to count."""
    batches = None
    while True:
        loader.set_target_device(torch.device("cpu"))
        try:
            batches = batches or iter(loader)
            batch = next(batches, None)
        finally:
            loader.set_target_device(device)
        if batch is None:
            return
        yield batch


def steps_of(
    loader: DataLoader,
    batches_per_step: int,
    place: tuple[object, ...],
    device: torch.device,
    stops: Stops,
) -> Iterator[Step]:
    """One pass over the loader, in an order that `place` seeds. Every worker must follow it.

    Several workers read one step ahead, so that a step needs only one exchange between them.
    """
    batches = iter(loader) if device.type == "cpu" else _on_host(loader, device)

    def read(index: int) -> Census:
        seed_everything(*place, index, workers.rank())
        return Census(stops.fetch(itertools.islice(batches, batches_per_step)), stops)

    upcoming = None
    for index in itertools.count():
        started_at = time.perf_counter()
        census = upcoming or read(index)
        stopping, weight, *counts = census.totals or workers.total(census.of_this_worker())
        if stopping:
            stops.stop()
        if not any(counts):
            return
        batches_of_step = _even_out(census.own, list(map(int, counts)), device)
        upcoming = read(index + 1) if len(counts) > 1 else None
        agreed = weight / len(counts) if upcoming else None
        yield Step(batches_of_step, started_at, agreed, upcoming)
