"""A base for callbacks that check the finished trainer before training starts."""

from typing import Sequence

from allennlp.training import GradientDescentTrainer
from allennlp.training.callbacks import TrainerCallback


class AttachedCallback(TrainerCallback):
    """Gets `attach` once, as soon as the trainer is built. `--dry-run` never calls `on_start`."""

    trainer: GradientDescentTrainer
    #: The scores that it adds to each validation.
    metric_names: Sequence[str] = ()

    def attach(self, trainer: GradientDescentTrainer) -> None:
        self.trainer = trainer

    def on_start(
        self, trainer: GradientDescentTrainer, is_primary: bool = True, **kwargs: object
    ) -> None:
        if self.trainer is not trainer:
            self.attach(trainer)
