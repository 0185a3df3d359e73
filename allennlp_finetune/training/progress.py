"""The `finetune` trainer's own state, and the two callbacks through which it sees each step."""

import dataclasses
import logging
import time
from typing import Any, Dict, Optional

from allennlp.common.checks import ConfigurationError
from allennlp.training.callbacks import TrainerCallback

from allennlp_finetune.training.loop.metric_state import restore_metrics, save_metrics
from allennlp_finetune.training.loop.weighting import Totals
from allennlp_finetune.training.parallel import workers
from allennlp_finetune.training.unfreeze import current_stage

logger = logging.getLogger(__name__)

FORMAT = 1


def highest_rate(optimizer: Any) -> Optional[float]:
    training = (g for g in optimizer.param_groups if any(p.requires_grad for p in g["params"]))
    return max((float(g["lr"]) for g in training if g.get("lr") is not None), default=None)


class Progress(TrainerCallback):
    """Runs before all other callbacks, to give them exact metrics. Checkpoints hold its state."""

    trainer: Any

    def __init__(self, trainer: Any, seed: int) -> None:
        super().__init__(trainer._serialization_dir)
        self.trainer = trainer
        self.seed = seed
        self.step = Totals()
        self.epoch = Totals()
        self.validation = Totals()
        self.validated_epochs: list[int] = []
        self.initial_metrics: dict[str, float] = {}
        self.last_epoch_metrics: dict[str, Any] = {}
        self._position: dict[str, float] = {}
        self._of_each_worker: list[dict[str, Any]] = []
        self._callback_effects: dict[str, Any] = {}

    def describe(self, totals: Totals) -> dict[str, float]:
        metrics = {"loss": self.epoch.loss, **self._position}
        if self.trainer.model._regularizer is not None:
            metrics["reg_loss"] = self.epoch.mean_penalty
        if totals.tokens:
            metrics["tokens_per_second"] = totals.tokens / totals.seconds
        return metrics

    def on_batch(
        self,
        trainer: Any,
        batch_inputs: Any,
        batch_outputs: Any,
        batch_metrics: Dict[str, Any],
        *args: Any,
        is_training: bool,
        **kwargs: Any,
    ) -> None:
        if not is_training:
            batch_metrics["loss"] = self.validation.loss
            return
        self.step.seconds = time.perf_counter() - trainer.data_loader.step_started_at
        self.epoch.add(self.step)
        position = {
            "learning_rate": highest_rate(trainer.optimizer),
            "stage": current_stage(trainer),
        }
        self._position = {name: value for name, value in position.items() if value is not None}
        batch_metrics.update(self.describe(self.step), batch_loss=self.step.loss)
        if "batch_reg_loss" in batch_metrics:
            batch_metrics["batch_reg_loss"] = self.step.penalty

    def on_epoch(self, trainer: Any, metrics: Dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # After a recovery the host has forgotten the last validation, if this epoch had none.
        self.last_epoch_metrics = {**self.initial_metrics, **self.last_epoch_metrics, **metrics}
        self.epoch = Totals()

    def gather(self) -> None:
        """Every worker calls this before the primary saves the state."""
        own = {"seed": self.seed, "metrics": save_metrics(self.trainer.model)}
        self._of_each_worker = workers.gather(own)

    def state_dict(self) -> Dict[str, Any]:
        trainer = self.trainer
        return {
            "format": FORMAT,
            "workers": self._of_each_worker,
            "epoch": dataclasses.asdict(self.epoch),
            "position": self._position,
            "validated_epochs": self.validated_epochs,
            "initial_metrics": self.initial_metrics,
            "last_epoch_metrics": self.last_epoch_metrics,
            "scaler": None if trainer._scaler is None else trainer._scaler.state_dict(),
            "callback_effects": {
                "should_validate": trainer._should_validate_this_epoch,
                "model_epoch": getattr(trainer.model, "epoch", None),
            },
        }

    def load_state_dict(self, state: Dict[str, Any]) -> None:
        if state.get("format") != FORMAT or "workers" not in state:
            raise ConfigurationError(
                "This checkpoint was written by another trainer, or by a later allennlp_finetune. "
                "Recover it with the trainer and the version that wrote it."
            )
        if len(state["workers"]) != workers.worker_count():
            raise ConfigurationError(
                f"This checkpoint is from {len(state['workers'])} workers. Recover with as many."
            )
        own = state["workers"][workers.rank()]
        self.seed = own["seed"]
        restore_metrics(self.trainer.model, own["metrics"], self.trainer.cuda_device)
        self.epoch = Totals(**state["epoch"])
        self._position = state["position"]
        self.validated_epochs = state["validated_epochs"]
        self.initial_metrics = state["initial_metrics"]
        self.last_epoch_metrics = state["last_epoch_metrics"]
        self._callback_effects = state["callback_effects"]
        if state["scaler"] is not None:
            self.trainer._scaler.load_state_dict(state["scaler"])

    def restore_callback_effects(self) -> None:
        """The host's `should_validate_callback` and `track_epoch_callback` restart at epoch 0."""
        if self._callback_effects:
            self.trainer._should_validate_this_epoch = self._callback_effects["should_validate"]
            if self._callback_effects["model_epoch"] is not None:
                self.trainer.model.epoch = self._callback_effects["model_epoch"]


class StepEnd(TrainerCallback):
    """Runs after all other callbacks, which may do the backward pass or read the gradients."""

    def on_start(self, trainer: Any, is_primary: bool = True, **kwargs: Any) -> None:
        trainer.progress.restore_callback_effects()

    def on_backward(
        self, trainer: Any, batch_outputs: Dict[str, Any], backward_called: bool, **kwargs: Any
    ) -> bool:
        if not backward_called:
            trainer.backward(batch_outputs["loss"])
        return True

    def on_batch(
        self,
        trainer: Any,
        batch_inputs: Any,
        batch_outputs: Any,
        batch_metrics: Dict[str, Any],
        *args: Any,
        is_training: bool,
        **kwargs: Any,
    ) -> None:
        if not is_training:
            return
        # A zeroed gradient would let momentum move a weight that a recovered run leaves alone.
        trainer.model.zero_grad(set_to_none=True)
        batch_metrics.pop("learning_rate", None)  # the progress bar would round it to 0.0000
        for exception in trainer.interrupts.agreed():
            trainer._checkpointer.save_checkpoint(trainer)
            logger.info(
                f"Stopped after step {trainer._total_batches_completed}, with a checkpoint. "
                "Go on with --recover."
            )
            raise exception
