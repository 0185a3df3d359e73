"""AllenNLP's callbacks assume that a run starts at its first step and validates once an epoch."""

from typing import TYPE_CHECKING

from allennlp.training.callbacks import ConfidenceChecksCallback, TrainerCallback
from allennlp.training.callbacks.log_writer import LogWriterCallback

if TYPE_CHECKING:
    from allennlp_finetune.training.trainer import FinetuneTrainer


def catch_up(callback: TrainerCallback, trainer: "FinetuneTrainer") -> None:
    """Do what the callback would have done at the steps before the one that runs first."""
    if not trainer._primary:
        return
    if isinstance(callback, LogWriterCallback) and callback._should_log_distributions_next_batch():
        callback._param_updates = {
            name: weight.detach().cpu().clone() for name, weight in trainer.model.named_parameters()
        }
    if isinstance(callback, ConfidenceChecksCallback) and trainer._total_batches_completed:
        callback._verification.destroy_hooks()


def log_validation(
    callback: TrainerCallback, trainer: "FinetuneTrainer", metrics: dict[str, float]
) -> None:
    """Under names of their own, since the writer numbers its `validation` values by epoch."""
    by_step = trainer._run_length.validate_every_steps is not None
    if isinstance(callback, LogWriterCallback) and by_step and trainer._primary:
        numbers = {name: v for name, v in metrics.items() if isinstance(v, (int, float))}
        callback.log_scalars(numbers, log_prefix="validation_by_step")
