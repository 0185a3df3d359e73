"""What the loop has measured so far. A checkpoint holds all of it."""

from dataclasses import dataclass, field
from typing import Optional

from allennlp.common.util import JsonDict

from allennlp_finetune.training.loop.weighting import Totals


@dataclass
class Progress:
    #: With a place in the run, this seeds the order of the data, dropout and masks.
    seed: int
    #: Sums over the steps of this epoch.
    epoch: Totals = field(default_factory=Totals)
    has_penalty: bool = False
    #: The rate and the stage of the latest step.
    position: dict[str, float] = field(default_factory=dict)
    #: The epoch of each validation so far; -1 for the one before training.
    validated_epochs: list[int] = field(default_factory=list)
    #: Of the weights as they are now: whether they were validated, and whether they are the best.
    is_validated: bool = False
    is_best: bool = False
    #: What `on_epoch` is given and may add to. It becomes metrics.json, with `initial_metrics`.
    metrics: JsonDict = field(default_factory=lambda: {"best_epoch": None})
    initial_metrics: dict[str, float] = field(default_factory=dict)

    def add_step(self, totals: Totals, rate: Optional[float], stage: Optional[int]) -> None:
        self.epoch.add(totals)
        position = {"learning_rate": rate, "stage": stage}
        self.position = {name: value for name, value in position.items() if value is not None}
        self.is_validated = self.is_best = False

    def note_best(self, epoch: int, validation: dict[str, float]) -> None:
        self.is_best = True
        self.metrics["best_epoch"] = epoch
        self.metrics.update({f"best_validation_{name}": v for name, v in validation.items()})

    def note_epoch(self, epoch: int, training: dict[str, float], duration: str) -> None:
        for name, value in training.items():
            self.metrics[f"training_{name}"] = value
            if name.startswith(("gpu_", "worker_")) and name.endswith("_memory_MB"):
                self.metrics[f"peak_{name}"] = max(self.metrics.get(f"peak_{name}", 0), value)
        self.metrics.update(training_duration=duration, epoch=epoch)

    def describe(self, timed: Totals) -> dict[str, float]:
        """The epoch's loss so far, and the speed over `timed`, which is a step or the epoch."""
        metrics = {"loss": self.epoch.loss, **self.position}
        if self.has_penalty:
            metrics["reg_loss"] = self.epoch.mean_penalty
        if timed.tokens:
            metrics["tokens_per_second"] = timed.tokens / timed.seconds
        return metrics
