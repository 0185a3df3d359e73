"""`Stepper`: one training step, and the optimizer, schedulers and scaler that it takes."""

import logging
import math
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Callable, Iterator, NamedTuple, Optional, Union

import torch
from allennlp.common.util import JsonDict
from allennlp.training.learning_rate_schedulers import LearningRateScheduler
from allennlp.training.momentum_schedulers import MomentumScheduler
from allennlp.training.moving_average import MovingAverage
from torch import Tensor

from allennlp_finetune.base import workers
from allennlp_finetune.base.seeding import derive_seed, seed_everything
from allennlp_finetune.base.shards import gathered
from allennlp_finetune.base.transfer import Number
from allennlp_finetune.tasks.task import Task
from allennlp_finetune.training import optimizers, schedules
from allennlp_finetune.training.batches import MicroBatch, Step, input_tokens
from allennlp_finetune.training.hooks import Hooks, Outputs
from allennlp_finetune.training.optimizers import fuse_adam, highest_rate
from allennlp_finetune.training.parallel.base import Parallel
from allennlp_finetune.training.state import RunState, Totals
from allennlp_finetune.training.table_rows import TableRows

logger = logging.getLogger(__name__)

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
Forward = Callable[[MicroBatch, bool], Outputs]


class NonFiniteError(FloatingPointError):
    """Training has diverged. No checkpoint holds the values."""


class StepResult(NamedTuple):
    outputs: list[Outputs]
    totals: Totals
    has_penalty: bool
    #: The gradient's norm, if it is asked for.
    norm: Optional[float]


def _weighted(outputs: Outputs, factor: float) -> Outputs:
    """A hook applies the factor, so that it also holds where a callback runs the backward pass."""
    if outputs.get("loss") is None:
        raise RuntimeError("The model's output has no 'loss', so it cannot train.")
    outputs["loss"] = outputs["loss"].float().clone()
    outputs["loss"].register_hook(lambda gradient: gradient * factor)
    return outputs


def _restore_average(average: MovingAverage, state: JsonDict) -> None:
    """AllenNLP's would swap in copies of the weights, which never train, and stay on the CPU."""
    live = average._parameters
    average.load_state_dict(state)
    average._parameters = live
    for copies in (average._shadows, average._backups):
        copies.update({name: copies[name].to(weight.device) for name, weight in live})


@dataclass
class Stepper:
    task: Task
    parallel: Parallel
    #: Read for the seed and the step's number, and never written.
    state: RunState
    optimizer: torch.optim.Optimizer
    learning_rate_scheduler: Optional[LearningRateScheduler] = None
    momentum_scheduler: Optional[MomentumScheduler] = None
    moving_average: Optional[MovingAverage] = None
    scaler: Optional[torch.amp.GradScaler] = None
    #: A limit for the gradient's norm. True only reports the norm.
    max_norm: Union[float, bool] = False
    precision: str = "fp32"
    speedups: bool = True
    #: Set for a precision that we chose, which must not change the score that is reported.
    validates_in_fp32: bool = False

    def __post_init__(self) -> None:
        self._is_adam_fused = self.speedups and fuse_adam(self.optimizer)
        is_sparse = self._is_adam_fused and workers.worker_count() == 1
        self._tables = TableRows(self.task.sparse_tables() if is_sparse else [], self.optimizer)
        if self.precision != "fp32":
            self.parallel.prepare_for_autocast()
        # Autocast gives oneDNN an LSTM in bf16, for which it has no kernel without AVX-512.
        has_lstm = any(isinstance(one, torch.nn.LSTM) for one in self.task.model.modules())
        self._is_onednn_unfit = has_lstm and torch.backends.cpu.get_cpu_capability() != "AVX512"

    def train_step(self, step: Step, forward: Forward, hooks: Hooks) -> StepResult:
        seed, number, own_clipping = self.state.seed, self.state.step + 1, hooks.own_clipping()
        can_fuse = self._is_adam_fused and own_clipping is None and self.scaler is None
        self.optimizer.zero_grad()
        self.task.seed_step(derive_seed(seed, number))

        # The step's weight is not known yet. A guess in its place keeps fp16 gradients in range.
        outputs, weights, likely, last = [], [], step.likely_weight, step.batches[-1]
        for batch in step.batches:
            worker = None if batch.is_shared else workers.rank()
            seed_everything(seed, number, batch.position, batch.number, worker)
            with nullcontext() if batch is last else self.parallel.no_sync():
                with self._tables.sparse_lookups() if can_fuse else nullcontext():
                    output = forward(batch, True)
                weights.append(self.task.loss_weight(batch.tensors, output) * batch.share)
                likely = weights[0] if likely is None else likely
                guess = max(1.0, likely * (last.position + 1))
                hooks.backward(_weighted(output, weights[-1] / guess))
            outputs.append(output := self._detached(output))

        # Sum over the workers. `factor` then turns the gradients into the mean over all targets.
        penalty = self.task.model.get_regularization_penalty()
        is_final = penalty is None and own_clipping is None
        loss, weight, tokens, square = step.sum_over_workers(
            sum(one["loss"].detach().double().reshape(()) * w for one, w in zip(outputs, weights)),
            sum(weights),
            sum(input_tokens(batch.tensors) * batch.share for batch in step.batches),
            self._squared_norm() if is_final else 0.0,
        )
        if not math.isfinite(loss):
            raise self.diverged("The loss", number)
        factor = guess * workers.worker_count() / weight if weight else 1.0
        totals = Totals(loss, weight, tokens, steps=1)

        if is_final:
            norm = self._scale_and_clip(square**0.5, factor, can_fuse)
        else:
            optimizers.scale(optimizers.gradient_values(self.task.model), factor)
            totals.penalty = 0.0 if penalty is None else self._add_penalty(penalty)
            norm = (own_clipping or self.clip_norm)()

        for scheduler in filter(None, (self.learning_rate_scheduler, self.momentum_scheduler)):
            scheduler.step_batch(number)
        self._update_weights(is_known_finite=is_final and math.isfinite(square))
        if self.moving_average is not None:
            self.moving_average.apply(number)
        return StepResult(outputs, totals, penalty is not None, norm)

    def _detached(self, outputs: Outputs) -> Outputs:
        """Kept through the next pass, a graph's small nodes would fragment the freed memory."""
        if not self.speedups:
            return outputs
        return {key: v.detach() if torch.is_tensor(v) else v for key, v in outputs.items()}

    def _add_penalty(self, penalty: Tensor) -> float:
        scaled = penalty if self.scaler is None else self.scaler.scale(penalty)
        optimizers.add_penalty(self.task.model, scaled)
        return gathered(penalty).item()

    def _squared_norm(self) -> Number:
        """This worker's share of it."""
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        return self.parallel.squared_norm_share(optimizers.gradient_values(self.task.model))

    def clip_norm(self) -> Optional[float]:
        """Of gradients that are already the mean."""
        return self._scale_and_clip(workers.total([self._squared_norm()])[0] ** 0.5, 1.0, False)

    def _scale_and_clip(self, norm: float, factor: float, can_fuse: bool) -> Optional[float]:
        """In one pass over the gradients. `norm` is theirs before `factor`."""
        norm *= factor
        if not math.isfinite(norm):
            named = ((name, weight.grad) for name, weight in self.task.model.named_parameters())
            culprit = self.parallel.first_non_finite(named)
            # A scaler finds its scale by overflowing now and then, and skips those steps.
            if culprit and self.scaler is not None and self.scaler.get_scale() > 1:
                return None
            what = f"The gradient of {culprit}" if culprit else "The gradient's norm"
            raise self.diverged(what, self.state.step + 1)
        if not isinstance(self.max_norm, bool):
            factor *= min(1.0, self.max_norm / (norm + 1e-6))
        if can_fuse and factor not in (0, 1):
            # Fused Adam divides by this as it reads each gradient, which saves even that pass.
            self.optimizer.grad_scale = torch.tensor(1 / factor)
        else:
            optimizers.scale(optimizers.gradient_values(self.task.model), factor)
        return None if self.max_norm is False else norm

    def _update_weights(self, is_known_finite: bool) -> None:
        # A finite norm spares the scaler its own wait, to see whether anything overflowed.
        if self.scaler is None or is_known_finite:
            self._tables.step(self.optimizer)
            vars(self.optimizer).pop("grad_scale", None)
        else:
            self.scaler.step(self.optimizer)
        if self.scaler is not None:
            self.scaler.update()

    def is_lowered(self, for_training: bool) -> bool:
        return self.precision != "fp32" and (for_training or not self.validates_in_fp32)

    @contextmanager
    def autocast(self, device: torch.device, for_training: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            if self.is_lowered(for_training):
                # The cache would hold a copy of every weight, of which a worker is to have a share.
                dtype, caches = PRECISIONS[self.precision], not self.parallel.is_sharded
                stack.enter_context(torch.autocast(device.type, dtype, cache_enabled=caches))
                if device.type == "cpu" and self._is_onednn_unfit:
                    stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
            yield

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Swaps in the moving average, if there is one."""
        with ExitStack() as stack:
            if self.moving_average is not None:
                self.moving_average.assign_average_value()
                stack.callback(self.moving_average.restore)
            yield

    def diverged(self, what: str, step: int) -> NonFiniteError:
        causes = [f"a rate that is too high (it is {highest_rate(self.optimizer)})"]
        if isinstance(self.max_norm, bool):
            causes.append("no clipping (set grad_norm: 1.0)")
        weights = self.task.model.parameters()
        if self.precision == "fp16" or any(weight.dtype == torch.float16 for weight in weights):
            causes.insert(0, "overflow in fp16 (use precision: 'bf16' on float32 weights)")
        if step == 1 and "loss" in what:
            causes.insert(0, "broken weights or inputs, since nothing has been updated yet")
        return NonFiniteError(
            f"{what} is not finite at step {step} (epoch {self.state.epoch}). The likely cause is "
            f"{', or '.join(causes)}. Earlier checkpoints are intact."
        )

    def state_dict(self) -> JsonDict:
        names = "optimizer learning_rate_scheduler momentum_scheduler moving_average scaler".split()
        stored = {name: part.state_dict() for name in names if (part := getattr(self, name))}
        if self.moving_average is not None:
            stored["moving_average"]["parameters"] = []  # the model's state has them
        return {**stored, "precision": self.precision}

    def load_state_dict(self, stored: JsonDict, is_resized: bool) -> None:
        if stored.get("precision", self.precision) != self.precision:
            logger.warning(
                f"The run has trained in {stored['precision']}, and goes on in {self.precision}, "
                "which 'auto' chooses on this machine. Its weights will differ by rounding."
            )
        self.optimizer.load_state_dict(stored["optimizer"])
        if (scheduler := self.learning_rate_scheduler) is not None:
            schedules.restore_scheduler(scheduler, stored["learning_rate_scheduler"], is_resized)
        if self.moving_average is not None:
            _restore_average(self.moving_average, stored["moving_average"])
        for name in ("momentum_scheduler", "scaler"):
            if getattr(self, name) is not None and stored.get(name) is not None:
                getattr(self, name).load_state_dict(stored[name])
