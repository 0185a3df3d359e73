"""Hands the host's loop its batches, a step at a time and in step with the other workers."""

import itertools
import time
from typing import Any, Iterator

import torch
from allennlp.data import DataLoader, Instance, TensorDict, Vocabulary
from allennlp.nn.util import move_to_device

from allennlp_finetune.training.loaders import count_batches
from allennlp_finetune.training.loop.seeding import seed_everything
from allennlp_finetune.training.parallel import workers


class Turn(dict):
    """One round of the host's inner loop. To the host and its callbacks it is an ordinary batch.

    Usually each worker has a batch of its own. Where shards are uneven, the host would drop what
    the longer ones have left. Here every worker runs all those batches and gives each a share of
    the weight, so that gradients and metrics count them once.
    """

    def __init__(self, batches: list[TensorDict], is_shared: bool, index: int, count: int) -> None:
        super().__init__(batches[0])
        self.batches = batches
        self.is_shared = is_shared
        #: Which of the step's `count` turns this is.
        self.index = index
        self.count = count


class Feed(DataLoader):
    def __init__(self, loader: DataLoader, batches_per_step: int) -> None:
        self.loader = loader
        self._batches_per_step = batches_per_step
        self._device = torch.device("cpu")
        lengths = workers.gather(count_batches(loader))
        self._length = None if None in lengths else max(length or 0 for length in lengths)
        #: Seeds the order of the next pass.
        self.place: tuple[Any, ...] = ()
        self.step_started_at = 0.0

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The loader does not know its length.")
        return self._length

    def __iter__(self) -> Iterator[TensorDict]:
        batches = iter(self.loader)
        for step in itertools.count():
            self.step_started_at = time.perf_counter()
            seed_everything(*self.place, step, workers.rank())
            turns = self._turns(list(itertools.islice(batches, self._batches_per_step)))
            if not turns:
                return
            yield from turns

    def _turns(self, own: list[TensorDict]) -> list[Turn]:
        mine = [len(own) * (rank == workers.rank()) for rank in range(workers.worker_count())]
        counts = [int(count) for count in workers.total(mine)]
        even, most = min(counts), max(counts)
        turns = [Turn([batch], False, index, most) for index, batch in enumerate(own[:even])]
        if even < most:
            leftovers = workers.gather(move_to_device(own[even:], -1))
            for index in range(most - even):
                shared = [batches[index] for batches in leftovers if index < len(batches)]
                turns.append(Turn(move_to_device(shared, self._device), True, even + index, most))
        return turns

    def iter_instances(self) -> Iterator[Instance]:
        return self.loader.iter_instances()

    def index_with(self, vocab: Vocabulary) -> None:
        self.loader.index_with(vocab)

    def set_target_device(self, device: torch.device) -> None:
        self._device = device
        self.loader.set_target_device(device)
