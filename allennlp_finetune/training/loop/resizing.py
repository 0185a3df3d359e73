"""Lets a recovered run end later, or sooner, than it was meant to."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict

from allennlp_finetune.training.length import RunLength
from allennlp_finetune.training.loop import schedules
from allennlp_finetune.training.parallel import workers
from allennlp_finetune.training.run_folder import how_to_start_anew

if TYPE_CHECKING:
    from allennlp_finetune.training.trainer import FinetuneTrainer

logger = logging.getLogger(__name__)


def _reopen(trainer: "FinetuneTrainer", metrics_file: Path) -> None:
    """The file says that the run is over, and which weights best.th holds."""
    is_over = trainer._primary and metrics_file.is_file()
    final: JsonDict = workers.gather(json.loads(metrics_file.read_bytes()) if is_over else {})[0]
    known = trainer.progress.metrics
    is_later = final and any(
        final.get(key) != known.get(key) for key in ("best_epoch", "best_step")
    )
    if is_later and not trainer.progress.is_best:
        logger.warning(
            f"The last checkpoint, at step {trainer._total_batches_completed}, is older than the "
            "best weights. The later steps run again, and the best weights are chosen anew."
        )
        trainer._metric_tracker._best_so_far = None
    if is_over:
        metrics_file.unlink()


def take_new_length(trainer: "FinetuneTrainer", before: RunLength) -> None:
    """For a trainer that has just been restored from the checkpoint of a run of length `before`."""
    folder = Path(trainer._serialization_dir)
    length, scheduler = trainer._run_length, trainer._learning_rate_scheduler
    epochs, step = trainer._epochs_completed, trainer._total_batches_completed
    point = epochs, trainer._batches_in_epoch_completed
    if point > (length.num_epochs or epochs + 1, 0) or step > (length.max_steps or step):
        raise ConfigurationError(
            f"The run is to end at {length.describe_limits()}, but its checkpoint is already "
            f"at step {step} (epoch {epochs}). Raise that limit."
        )
    per_epoch = (step - point[1]) / epochs if epochs else None
    schedules.fit_to_max_steps(scheduler, length, per_epoch)
    was_over = epochs == before.num_epochs or step == before.max_steps
    if scheduler is not None and was_over and not trainer._is_at_limit():
        scheduler.step_batch(step + 1)
        if all(group.get("lr") == 0 for group in trainer.optimizer.param_groups):
            raise ConfigurationError(
                f"The run would go on from step {step} at a rate of 0, since its schedule has "
                "ended. If the scheduler has a 't_max', raise that too. "
                + how_to_start_anew(folder, point)
            )
    logger.info(
        f"The run was to end at {before.describe_limits()}, and now ends at "
        f"{length.describe_limits()}."
    )
    _reopen(trainer, folder / "metrics.json")
