"""The lines in which the `finetune` trainer tells a person what it does."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from allennlp.common import util as common_util
from allennlp.training import GradientDescentTrainer

from allennlp_finetune.console.text import describe_metrics, number
from allennlp_finetune.modeling.base import TransformerModel
from allennlp_finetune.planning.structure import find_anatomy
from allennlp_finetune.training.loop.validation import watched_metrics
from allennlp_finetune.training.unfreeze import GradualUnfreeze

if TYPE_CHECKING:
    from allennlp_finetune.training.trainer import FinetuneTrainer

logger = logging.getLogger(__name__)


def peak_memory() -> dict[str, float]:
    """Under the names that the stock trainer gives these. Every worker must call this."""
    peaks = {"worker": common_util.peak_cpu_memory(), "gpu": common_util.peak_gpu_memory()}
    return {
        f"{kind}_{index}_memory_MB": size / 2**20
        for kind, sizes in peaks.items()
        for index, size in sizes.items()
    }


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def say_what_trains(trainer: "FinetuneTrainer") -> None:
    anatomy, length = find_anatomy(trainer.model), trainer._run_length
    groups = trainer.optimizer.param_groups
    held = {weight for group in groups for weight in group["params"] if weight.requires_grad}
    weights = dict(trainer.model.named_parameters())
    trained = [name for name, weight in weights.items() if weight in held]
    for callback in trainer._callbacks:
        if isinstance(callback, GradualUnfreeze):
            trained = [name for name in trained if callback.start_of_parameter(name) is not None]
    moving = {weights[name] for name in trained}
    rates = [g.get("initial_lr", g.get("lr")) for g in groups if moving.intersection(g["params"])]
    rates = sorted({rate for rate in rates if rate is not None})
    extremes = " to ".join(dict.fromkeys(f"{rate:.3g}" for rate in rates[:1] + rates[-1:]))
    logger.info(
        f"Training {anatomy.count(trained):,} of {anatomy.count(list(weights)):,} weights "
        f"({anatomy.describe(trained)})" + (f" at a rate of {extremes}." if rates else ".")
    )
    idle = [
        name
        for part in anatomy.parts
        if not set(part.parameters) & set(trained)
        for name in part.parameters
    ]
    if idle and isinstance(trainer.model, TransformerModel) and trainer.model.recipe.from_scratch:
        logger.warning(
            f"'from_scratch' is true, and {anatomy.describe(idle)} never train, so they stay as "
            "they start. Unless you load weights for them, remove the keys that freeze them."
        )
    spans = {"step": length.steps, "epoch": length.epochs}
    span = " in ".join(_counted(count, noun) for noun, count in spans.items() if count)
    if length.passes > 1:
        span += f" of {length.passes:,} passes each (for 'min_steps_per_epoch')"
    where = _counted(trainer._world_size, "worker") if trainer._distributed else trainer.cuda_device
    logger.info(f"{span}, on {where}, in {trainer._precision}.")


def say_how_epoch_went(trainer: "FinetuneTrainer", metrics: dict[str, float]) -> None:
    """Where no validation has a line for it."""
    if not trainer.progress.is_validated and trainer._run_length.validate_every_steps is None:
        logger.info(
            f"Step {trainer._total_batches_completed:,} (epoch {trainer._epochs_completed}): "
            f"training {describe_metrics(metrics, ['loss'])}"
        )


def say_how_it_ended(trainer: "FinetuneTrainer") -> None:
    tracker, progress = trainer._metric_tracker, trainer.progress
    if tracker.should_stop_early() and not trainer._is_at_limit():
        logger.info(
            f"Stopped early, after {_counted(tracker._epochs_with_no_improvement, 'validation')} "
            "without a new best. To train on, raise 'patience' and use --recover."
        )
    if not tracker.best_epoch_metrics:
        return
    results = []
    for name in watched_metrics(trainer):
        best = tracker.best_epoch_metrics[name]
        before = progress.initial_metrics.get(f"initial_validation_{name}")
        change = f" ({number(before)} before training, {best / before - 1:+.0%})" if before else ""
        results.append(f"{name} {number(best)}{change}")
    step = progress.metrics.get("best_step")
    place = f"epoch {progress.metrics['best_epoch']}" if step is None else f"step {step:,}"
    logger.info(f"The best weights are those of {place}: {', '.join(results)}.")


def say_test_result(trainer: GradientDescentTrainer, metrics: dict[str, float]) -> None:
    tested = {key[len("test_") :]: v for key, v in metrics.items() if key.startswith("test_")}
    if tested:
        logger.info(f"On the test data: {describe_metrics(tested, watched_metrics(trainer))}")
    logger.info(f"All metrics are in {Path(trainer._serialization_dir, 'metrics.json')}")


def warn_if_past_the_schedule(trainer: "FinetuneTrainer") -> None:
    planned, rate = trainer._run_length.steps, trainer.progress.position.get("learning_rate")
    if trainer._total_batches_completed - 1 == planned and rate == 0:
        logger.warning(
            f"The run is past the {planned:,} steps that its schedule spans, and goes on at a rate "
            "of 0. Its epochs have more batches than were counted. Set 'max_steps' in place "
            "of 'num_epochs', and the schedule spans the run."
        )
