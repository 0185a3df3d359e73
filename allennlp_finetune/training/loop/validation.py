"""One validation, and what follows from its result."""

import logging
import math
from contextlib import contextmanager
from typing import TYPE_CHECKING, Iterator, Optional

import torch
from allennlp.training import GradientDescentTrainer
from allennlp.training import util as training_util

from allennlp_finetune.console import describe_metrics
from allennlp_finetune.training.attachment import AttachedCallback
from allennlp_finetune.training.loop import stock_callbacks
from allennlp_finetune.training.loop.batches import Step, steps_of
from allennlp_finetune.training.loop.divergence import diverged
from allennlp_finetune.training.loop.metric_state import metrics_set_aside
from allennlp_finetune.training.loop.step import forward
from allennlp_finetune.training.loop.weighting import Totals, batch_weight
from allennlp_finetune.training.parallel import workers

if TYPE_CHECKING:
    from allennlp_finetune.training.trainer import FinetuneTrainer

logger = logging.getLogger(__name__)


@contextmanager
def averaged_weights(trainer: GradientDescentTrainer) -> Iterator[None]:
    """Swaps in the moving average, if there is one."""
    average = trainer._moving_average
    if average is not None:
        average.assign_average_value()
    try:
        yield
    finally:
        if average is not None:
            average.restore()


@contextmanager
def training_set_aside(trainer: GradientDescentTrainer) -> Iterator[None]:
    """Training and validation share the model's metrics, and its mode."""
    modes = {module: module.training for module in trainer._pytorch_model.modules()}
    with metrics_set_aside(trainer.model, trainer.cuda_device):
        yield
    trainer._pytorch_model.train()
    for module, is_training in modes.items():
        module.training = is_training


def validation_steps(trainer: "FinetuneTrainer", epoch: int) -> Iterator[Step]:
    place = (trainer.progress.seed, "validation", epoch)
    loader = trainer._validation_data_loader
    return steps_of(loader, 1, place, trainer.cuda_device, trainer._stops)


def summed_loss(trainer: "FinetuneTrainer", epoch: int) -> tuple[float, Optional[float], float]:
    """This worker's weighted loss, its penalty and its weight. No penalty is added here."""
    trainer._pytorch_model.eval()
    penalty = None if trainer.model.get_regularization_penalty() is None else 0.0
    totals, scored, loss = Totals(), 0, 0.0
    batches = (batch for step in validation_steps(trainer, epoch) for batch in step.batches)
    with averaged_weights(trainer):
        for number, batch in enumerate(batches, 1):
            outputs = forward(trainer, batch, for_training=False)
            if outputs.get("loss") is not None:
                loss, weight = outputs["loss"].item(), batch_weight(batch.tensors, outputs)
                if not math.isfinite(loss):
                    raise diverged(trainer, "Validation", trainer._total_batches_completed)
                totals.add(Totals(loss * weight * batch.share, weight * batch.share))
                scored += 1
            metrics = training_util.get_metrics(
                trainer.model, totals.weighted_loss, penalty, loss, penalty, totals.weight
            )
            trainer._progress_bar.show_validation(number)
            for callback in trainer._callbacks:
                callback.on_batch(
                    trainer,
                    [batch.tensors],
                    [outputs],
                    metrics,
                    epoch,
                    scored,
                    is_training=False,
                    is_primary=trainer._primary,
                )
    return totals.weighted_loss, penalty, totals.weight


def _measure(trainer: "FinetuneTrainer", epoch: int) -> dict[str, float]:
    with torch.no_grad():
        loss, penalty, weight = trainer._validation_loss(epoch)
        loss, summed_penalty, weight = workers.total([loss, penalty or 0.0, weight])
        trainer.progress.validated_epochs.append(epoch)
        penalty = None if penalty is None else summed_penalty
        own = training_util.get_metrics(trainer.model, loss, penalty, None, None, weight, True)
    # A metric may be each worker's own, and all must agree on the best weights and when to stop.
    return workers.gather(own)[0]


def watched_metrics(trainer: GradientDescentTrainer) -> list[str]:
    return [name for _, name in trainer._metric_tracker.tracked_metrics]


def metrics_of_callbacks(trainer: GradientDescentTrainer) -> list[str]:
    """Scores that a callback adds to the model's in validation. Higher is better in each."""
    return [
        name
        for one in trainer._callbacks
        if isinstance(one, AttachedCallback)
        for name in one.metric_names
    ]


def validate_before_training(trainer: "FinetuneTrainer") -> None:
    metrics = _measure(trainer, -1)
    metrics.pop("reg_loss", None)
    trainer.progress.initial_metrics = {f"initial_validation_{k}": v for k, v in metrics.items()}
    logger.info(f"Before training: {describe_metrics(metrics, watched_metrics(trainer))}")


def validate(trainer: "FinetuneTrainer") -> float:
    """Measure, note whether these weights are the best, and tell the callbacks. Gives the score."""
    progress, tracker, epoch = trainer.progress, trainer._metric_tracker, trainer._epochs_completed
    step, best_epoch = trainer._total_batches_completed, tracker.best_epoch
    metrics = _measure(trainer, epoch)
    tracker.add_metrics(metrics)
    progress.is_validated = True
    progress.metrics.update({f"validation_{name}": value for name, value in metrics.items()})
    if tracker.is_best_so_far():
        best_epoch, tracker.best_epoch_metrics = epoch, metrics
        progress.note_best(epoch, metrics)
        if trainer._run_length.validate_every_steps is not None:
            progress.metrics["best_step"] = step
    tracker.best_epoch = best_epoch  # it counts validations, which need not be epochs
    logger.info(
        f"Step {step:,} (epoch {epoch}): {describe_metrics(metrics, watched_metrics(trainer))}"
        + (" (best)" if tracker.is_best_so_far() else "")
    )
    for callback in trainer._callbacks:
        stock_callbacks.log_validation(callback, trainer, metrics)
        if hasattr(callback, "on_validation"):
            callback.on_validation(trainer, metrics=metrics, is_primary=trainer._primary)
    return tracker.combined_score(metrics)
