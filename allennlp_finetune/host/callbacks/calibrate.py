"""The `calibrate` callback."""

import logging

import torch
from allennlp.common.util import JsonDict
from allennlp.data import TensorDict
from allennlp.training import GradientDescentTrainer
from allennlp.training.callbacks import TrainerCallback

from allennlp_finetune.base import workers
from allennlp_finetune.base.registration import register
from allennlp_finetune.host.callbacks.on_head import HeadCallback
from allennlp_finetune.host.callbacks.recorder import RunRecorder
from allennlp_finetune.host.trainer.view import TrainerView
from allennlp_finetune.tasks.classifier.model import TransformerClassifier
from allennlp_finetune.tasks.labelled.calibration import Calibration, coverage
from allennlp_finetune.tasks.labelled.head_rows import HeadRows

logger = logging.getLogger(__name__)


@register(TrainerCallback, "calibrate")
class Calibrate(HeadCallback):
    """Fits a temperature at the best validation, and folds it into the head when the run ends."""

    name = "calibrate"

    def __init__(self, serialization_dir: str) -> None:
        super().__init__(serialization_dir)
        self._rows: list[HeadRows] = []
        #: Of the best validation. It has the head as it was, so that none is calibrated twice.
        self._best: JsonDict = {}

    def attach(self, view: TrainerView) -> None:
        super().attach(view)
        if view.loaders.validation is None:
            raise self.refusal("rows that are not trained on", "Set 'validation_data_path'.")

    def on_batch(
        self,
        trainer: GradientDescentTrainer,
        batch_inputs: list[TensorDict],
        batch_outputs: list[JsonDict],
        batch_metrics: JsonDict,
        epoch: int,
        batch_number: int,
        is_training: bool,
        **kwargs: object,
    ) -> None:
        if not is_training and self.model.problem != "regression":
            self._rows = self._rows if batch_number > 1 else []
            self._rows.append(self.model.head_rows(batch_inputs[0], batch_outputs[0]["logits"]))

    def on_validation(self, trainer: GradientDescentTrainer, **kwargs: object) -> None:
        own, self._rows = self._rows, []
        if not self.view.tracker.is_best_so_far() or self.model.problem == "regression":
            return
        rows = self.of_all_workers(own)
        calibration = workers.gather(Calibration.of(rows, self.layer.bias is not None))[0]
        self._best = {"head": self.copy_of_head(), "step": self.view.step, **calibration._asdict()}
        if rows.problem == "single_label" and len(rows.values):
            rows = calibration.applied_to(rows)
            keys = rows.targets.tolist(), None, rows.weights.tolist()
            loss, weight = self.model.one_label_loss(rows.values, *keys)
            self._best["loss"] = float(loss) / (weight or 1)
            if isinstance(self.model, TransformerClassifier):
                self._best["coverage"] = coverage(rows)

    def adjust_best_weights(self) -> bool:
        best, state = self._best, self.loop.state
        if not best:
            return False
        self.layer.load_state_dict(best["head"])
        Calibration(best["scale"], best["thresholds"]).fold_into(self.layer)
        state.metrics["temperature"] = 1 / best["scale"]
        if "coverage" in best:
            state.metrics["coverage"] = best["coverage"]
        if "loss" in best:
            state.rescore_best({"loss": best["loss"]})
        else:
            self._score_again()
        chosen = ", and chose the thresholds" * bool(torch.any(best["thresholds"]))
        logger.info(f"Calibrated with a temperature of {1 / best['scale']:.3g}{chosen}.")
        return True

    def _score_again(self) -> None:
        """New thresholds give other labels, and the reported scores must be those."""
        self.loop.state.rescore_best(self.loop.validator.measure(self.view.epoch))
        self._rows = []
        for recorder in self.view.callbacks_of(RunRecorder) if self.view.is_primary else ():
            recorder.write_details({**(self.view.task.details() or {}), "step": self._best["step"]})

    def state_dict(self) -> JsonDict:
        return {"format": 1, "best": self._best}

    def load_state_dict(self, state_dict: JsonDict) -> None:
        self._best = state_dict["best"]
