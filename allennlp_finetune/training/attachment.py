"""A base for callbacks that check the finished trainer before training starts."""

from typing import Any

from allennlp.training.callbacks import TrainerCallback


class AttachedCallback(TrainerCallback):
    """Gets `attach` once, as soon as the trainer is built. `--dry-run` never calls `on_start`."""

    trainer: Any

    def attach(self, trainer: Any) -> None:
        self.trainer = trainer

    def on_start(self, trainer: Any, is_primary: bool = True, **kwargs: Any) -> None:
        if self.trainer is not trainer:
            self.attach(trainer)
