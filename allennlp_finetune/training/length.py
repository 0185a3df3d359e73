"""How long a run is, in epochs, steps and validations, under either trainer."""

import dataclasses
import logging
import math
from typing import Callable, Iterable, Optional

from allennlp.common.checks import ConfigurationError
from allennlp.data import DataLoader
from allennlp.training import GradientDescentTrainer

from allennlp_finetune.defaults import Defaults
from allennlp_finetune.training.loaders import count_batches
from allennlp_finetune.training.loop.batches import steps_of
from allennlp_finetune.training.loop.seeding import preserved_random_state
from allennlp_finetune.training.loop.signals import Stops
from allennlp_finetune.training.parallel import workers

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunLength:
    """The limits that the config sets, and what follows from them. None is unset, or unknown."""

    num_epochs: Optional[int]
    steps_per_epoch: Optional[int]
    max_steps: Optional[int] = None
    validate_every_steps: Optional[int] = None
    #: How often an epoch goes through the loader. `steps_per_epoch` counts them all.
    passes: int = 1

    @property
    def steps(self) -> Optional[int]:
        if self.num_epochs is None:
            return self.max_steps
        if self.steps_per_epoch is None:
            return None
        whole_epochs = self.num_epochs * self.steps_per_epoch
        return min(whole_epochs, self.max_steps or whole_epochs)

    @property
    def epochs(self) -> Optional[int]:
        """An epoch that `max_steps` cuts short counts as one."""
        if self.steps is None or not self.steps_per_epoch:
            return self.num_epochs
        return math.ceil(self.steps / self.steps_per_epoch)

    @property
    def validations(self) -> Optional[int]:
        if self.validate_every_steps is None:
            return self.epochs
        return None if self.steps is None else math.ceil(self.steps / self.validate_every_steps)

    def with_long_epochs(
        self, min_steps_per_epoch: Optional[int], defaults: Defaults
    ) -> "RunLength":
        if min_steps_per_epoch is not None and self.steps_per_epoch is None:
            defaults.refuse(
                ConfigurationError(
                    "'min_steps_per_epoch' would have no effect, since the loader cannot tell its "
                    "length. Remove that key, or the loader's 'max_instances_in_memory'."
                )
            )
        if not (min_steps_per_epoch and self.steps_per_epoch):
            return self
        passes = math.ceil(min_steps_per_epoch / self.steps_per_epoch)
        return dataclasses.replace(
            self, steps_per_epoch=passes * self.steps_per_epoch, passes=passes
        )

    def stored(self) -> dict[str, Optional[int]]:
        """For a checkpoint. The passes follow from the config and the data, which cannot change."""
        return {key: value for key, value in dataclasses.asdict(self).items() if key != "passes"}

    def describe_limits(self) -> str:
        limits = {"num_epochs": self.num_epochs, "max_steps": self.max_steps}
        return ", ".join(f"{key}: {value}" for key, value in limits.items() if value is not None)


def count_steps(
    loader: DataLoader, batches_per_step: int, shard: Callable[[Iterable[int]], int]
) -> Optional[int]:
    """Steps in an epoch, which lasts as long as the `min` or the `max` of the workers' shards."""
    counts = workers.gather(count_batches(loader))
    if None in counts:
        return None
    return math.ceil(shard(count or 0 for count in counts) / batches_per_step)


def _has_own_length(trainer: GradientDescentTrainer) -> bool:
    return isinstance(getattr(trainer, "_run_length", None), RunLength)


def run_length(trainer: GradientDescentTrainer) -> RunLength:
    """Every worker must call this."""
    if _has_own_length(trainer):
        return trainer._run_length
    batches_per_step = trainer._num_gradient_accumulation_steps
    return RunLength(trainer._num_epochs, count_steps(trainer.data_loader, batches_per_step, min))


def counted_run_length(trainer: GradientDescentTrainer) -> RunLength:
    """As `run_length`, but reads the data once if the steps are unknown without that."""
    length, batches_per_step = run_length(trainer), trainer._num_gradient_accumulation_steps
    if length.steps is not None:
        return length
    logger.info("Reading the training data once, to count its batches.")
    if _has_own_length(trainer):
        steps = steps_of(trainer.data_loader, batches_per_step, (), trainer.cuda_device, Stops())
        trainer._run_length = dataclasses.replace(length, steps_per_epoch=sum(1 for _ in steps))
        return trainer._run_length
    with preserved_random_state():
        batches = min(workers.gather(sum(1 for _ in trainer.data_loader)))
    return dataclasses.replace(length, steps_per_epoch=math.ceil(batches / batches_per_step))
