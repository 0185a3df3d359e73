"""Runs a trainer's own loop for one training step, or for one validation batch."""

import functools
import itertools
from contextlib import ExitStack, contextmanager, suppress
from typing import Iterator

import torch
from allennlp.common.checks import ConfigurationError
from allennlp.training import GradientDescentTrainer
from allennlp.training.callbacks import TensorBoardCallback, TrainerCallback

from allennlp_compat.patch import replaced

# It would open a run in the user's account.
_WANDB = "allennlp.training.callbacks.wandb"


class _Enough(BaseException):
    """Not an Exception, so that no handler of errors takes it for one."""


class _Stop(TrainerCallback):
    def __init__(self) -> None:
        super().__init__("")
        self.has_trained = False

    def on_batch(self, *args: object, **keys: object) -> None:
        self.has_trained = bool(keys.get("is_training", True))
        raise _Enough

    def on_epoch(self, *args: object, **keys: object) -> None:
        raise _Enough


@contextmanager
def _stopping(trainer: GradientDescentTrainer) -> Iterator[_Stop]:
    """After the other callbacks have seen a batch. None is told that the run has ended."""
    stop = _Stop()
    callbacks = [
        callback
        for callback in trainer._callbacks
        if all(kind.__module__ != _WANDB for kind in type(callback).__mro__)
    ]
    with ExitStack() as stack:
        stack.enter_context(replaced(trainer, "_callbacks", [*callbacks, stop]))
        for callback in callbacks:  # that is when they export, and upload
            stack.enter_context(replaced(callback, "on_end", lambda *args, **keys: None))
        stack.enter_context(suppress(_Enough))
        yield stop


def close_logs(trainer: GradientDescentTrainer) -> None:
    """Their threads write to the run's folder, which is about to go."""
    for callback in trainer._callbacks:
        if isinstance(callback, TensorBoardCallback):
            callback.close()


def train(trainer: GradientDescentTrainer) -> None:
    step, steps_taken = trainer.optimizer.step, itertools.count()

    @functools.wraps(step)
    def step_once(*args: object, **keys: object) -> object:
        """A project's own loop may call no callback."""
        if next(steps_taken):
            raise _Enough
        return step(*args, **keys)

    with _stopping(trainer) as stop, replaced(trainer.optimizer, "step", step_once):
        trainer.train()
    if not stop.has_trained and not next(steps_taken):
        raise ConfigurationError(
            "The training data gave no batch. Check 'train_data_path' and 'data_loader'."
        )


def validate(trainer: GradientDescentTrainer) -> None:
    """Without validation data it takes a training batch, as prediction uses eval mode too."""
    with torch.no_grad():
        if trainer._validation_data_loader is None:
            trainer.model.eval()
            trainer.batch_outputs(next(iter(trainer.data_loader)), for_training=False)
        else:
            with _stopping(trainer):
                trainer._validation_loss(0)
        with suppress(ZeroDivisionError):  # one batch may lack what a metric counts
            trainer.model.get_metrics(reset=True)
