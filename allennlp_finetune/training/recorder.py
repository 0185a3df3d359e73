"""The `record_run` callback, which writes what `allennlp report` draws."""

import json
import math
import time
from pathlib import Path
from typing import Any, Dict

from allennlp.training.callbacks import TrainerCallback

from allennlp_finetune.planning.record import RECORD_FILE, RECORD_FORMAT
from allennlp_finetune.planning.structure import find_anatomy
from allennlp_finetune.registration import CheckedKeys, register
from allennlp_finetune.training.attachment import AttachedCallback
from allennlp_finetune.training.drift import Drift
from allennlp_finetune.training.loaders import known_steps_per_epoch
from allennlp_finetune.training.loop.weighting import input_tokens
from allennlp_finetune.training.unfreeze import current_stage

# About this many lines of each kind, however long the run.
_STEP_LINES = 2000
_PART_LINES = 100
_ASSUMED_STEPS = 20000


@register(TrainerCallback, "record_run")
class RunRecorder(CheckedKeys, AttachedCallback):
    def __init__(self, serialization_dir: str) -> None:
        super().__init__(serialization_dir)
        self._path = Path(serialization_dir, RECORD_FILE)
        self._size = 0

    def attach(self, trainer: Any) -> None:
        super().attach(trainer)
        # Before any checkpoint is restored, so that a recovered run has the same origin.
        self._anatomy = find_anatomy(trainer.model)
        self._drift = Drift(trainer.model, self._anatomy)
        self._total_steps = trainer._num_epochs * (known_steps_per_epoch(trainer) or 0) or None

    def _write(self, kind: str, **fields: Any) -> None:
        line = {"kind": kind, "step": self.trainer._total_batches_completed, **fields}
        with open(self._path, "ab") as file:
            self._size += file.write(json.dumps(line).encode() + b"\n")

    def on_start(self, trainer: Any, is_primary: bool = True, **kwargs: Any) -> None:
        super().on_start(trainer, is_primary, **kwargs)
        self._stage = current_stage(trainer)
        self._last_step_ended = time.perf_counter()
        if not is_primary:
            return
        # Steps after the checkpoint will be run, and recorded, again.
        with open(self._path, "ab") as file:
            self._size = min(self._size, file.tell())
            file.truncate(self._size)
        if not self._size:
            parts = [part.name for part in self._anatomy.parts]
            self._write("run", format=RECORD_FORMAT, parts=parts, total_steps=self._total_steps)

    def _write_parts(self) -> None:
        parameters = dict(self.trainer.model.named_parameters())
        rate_of = {
            weight: float(group.get("lr") or 0)
            for group in self.trainer.optimizer.param_groups
            for weight in group["params"]
            # A part that has only just been thawed did not train in this step.
            if weight.grad is not None
        }
        rates = {
            part.name: max(rate_of.get(parameters[name], 0.0) for name in part.parameters)
            for part in self._anatomy.parts
            if part.parameters
        }
        self._write("parts", rates=rates, drift=self._drift.measure())

    def on_batch(
        self,
        trainer: Any,
        batch_inputs: Any,
        batch_outputs: Any,
        batch_metrics: Dict[str, Any],
        *args: Any,
        is_training: bool,
        is_primary: bool = True,
        **kwargs: Any,
    ) -> None:
        began, self._last_step_ended = self._last_step_ended, time.perf_counter()
        if not (is_training and is_primary):
            return
        step, total = trainer._total_batches_completed, self._total_steps or _ASSUMED_STEPS
        if step in (1, total) or step % math.ceil(total / _STEP_LINES) == 0:
            speed = batch_metrics.get("tokens_per_second")
            if speed is None:
                tokens = sum(map(input_tokens, batch_inputs)) * trainer._world_size
                speed = tokens / (self._last_step_ended - began)
            self._write("step", loss=batch_metrics["batch_loss"], tokens_per_second=speed)
        if step in (1, total) or step % math.ceil(total / _PART_LINES) == 0:
            self._write_parts()
        self._write_new_stage()

    def on_epoch(
        self,
        trainer: Any,
        metrics: Dict[str, Any],
        epoch: int,
        is_primary: bool = True,
        **kwargs: Any,
    ) -> None:
        if is_primary:
            if hasattr(trainer, "progress"):
                metrics = {**trainer.progress.initial_metrics, **metrics}
            numbers = {k: v for k, v in metrics.items() if isinstance(v, (int, float))}
            self._write("epoch", epoch=epoch, metrics=numbers)
            self._write_new_stage()

    def _write_new_stage(self) -> None:
        stage = current_stage(self.trainer)
        if stage != self._stage:
            self._stage = stage
            self._write("stage", stage=stage)

    def state_dict(self) -> Dict[str, Any]:
        return {"size": self._size}

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        self._size = state_dict["size"]
