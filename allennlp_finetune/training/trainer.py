"""The `finetune` trainer: the host's loop, with hooks that make its result exact."""

import inspect
import logging
import math
import os
import random
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, Dict, NoReturn, Optional, Tuple

import torch
from allennlp.common.checks import ConfigurationError
from allennlp.data import DataLoader, TensorDict
from allennlp.models import Model
from allennlp.training import Checkpointer, GradientDescentTrainer, Trainer
from allennlp.training.callbacks import TrainerCallback
from allennlp.training.trainer import TrainerCheckpoint

from allennlp_finetune.atomic import atomically, remove_partial_files
from allennlp_finetune.registration import CheckedKeys, register, require, require_choice
from allennlp_finetune.training.feed import Feed, Turn
from allennlp_finetune.training.loaders import has_unrepeatable_order
from allennlp_finetune.training.loop import gradients
from allennlp_finetune.training.loop.checkpointer import AtomicCheckpointer, save_atomically
from allennlp_finetune.training.loop.seeding import derive_seed, seed_everything
from allennlp_finetune.training.loop.signals import Interrupts
from allennlp_finetune.training.loop.weighting import (
    StepWeights,
    Totals,
    batch_weight,
    input_tokens,
)
from allennlp_finetune.training.parallel import workers
from allennlp_finetune.training.progress import Progress, StepEnd, highest_rate
from allennlp_finetune.training.recorder import RunRecorder
from allennlp_finetune.training.tuning import PRECISIONS, allows_speedups, check_precision, tune

logger = logging.getLogger(__name__)


class NonFiniteError(FloatingPointError):
    """Training has diverged. No checkpoint holds the values."""


def _as_feed(loader: Any, batches_per_step: int) -> Any:
    require(batches_per_step >= 1, "num_gradient_accumulation_steps", batches_per_step, "from 1")
    return loader if loader is None or isinstance(loader, Feed) else Feed(loader, batches_per_step)


@register(Trainer, "finetune", constructor="from_partial_objects")
class FinetuneTrainer(CheckedKeys, GradientDescentTrainer):
    """Adds token-weighted accumulation, exact resume, atomic checkpoints and `precision`."""

    _callbacks: list[Any]

    def __init__(
        self,
        model: Model,
        optimizer: torch.optim.Optimizer,
        data_loader: DataLoader,
        *,
        precision: Optional[str] = None,
        validate_first: bool = False,
        speedups: bool = True,
        **kwargs: Any,
    ) -> None:
        precision = precision or ("fp16" if kwargs.get("use_amp") else "fp32")
        require_choice("precision", precision, PRECISIONS)
        check_precision(precision, model, kwargs.get("use_amp", False))
        kwargs.setdefault("run_confidence_checks", False)
        kwargs.update(
            use_amp=precision == "fp16",
            validation_data_loader=_as_feed(kwargs.get("validation_data_loader"), 1),
        )
        feed = _as_feed(data_loader, kwargs.get("num_gradient_accumulation_steps", 1))
        super().__init__(model, optimizer, feed, **kwargs)
        self._check_setup(validate_first)
        self._autocast_type = PRECISIONS[precision]
        self._validates_first = validate_first
        self._speedups = speedups and allows_speedups(model)
        self._is_adam_fused = tune(model, optimizer, self._speedups)
        self._weights = StepWeights()
        self.interrupts = Interrupts()
        # Masks must be the same on every worker, and the config's seeds decide them.
        self.progress = Progress(self, derive_seed(random.getrandbits(64), torch.initial_seed()))
        if kwargs.get("enable_default_callbacks", True) and not any(
            isinstance(callback, RunRecorder) for callback in self._callbacks
        ):
            self._callbacks.append(RunRecorder(self._serialization_dir))
        self._callbacks = [self.progress, *self._callbacks, StepEnd(self._serialization_dir)]
        if type(self._checkpointer) is Checkpointer:
            self._checkpointer: Any = AtomicCheckpointer(self._checkpointer)

    def _check_setup(self, validate_first: bool) -> None:
        require(self._num_epochs >= 1, "num_epochs", self._num_epochs, "at least 1")
        if validate_first and self._validation_data_loader is None:
            raise ConfigurationError("'validate_first' is true; also set 'validation_data_path'.")
        if self._ddp_wrapped_model is not None and self._ddp_wrapped_model.is_sharded:
            raise ConfigurationError(
                "The finetune trainer runs on torch's DDP. Remove 'ddp_accelerator', or use the "
                "trainer 'gradient_descent' for sharded training."
            )
        if type(self._checkpointer) not in (Checkpointer, type(None)):
            if self._distributed:
                raise ConfigurationError(
                    "The distributed finetune trainer needs all workers to save at the same "
                    "step. Remove the checkpointer's 'type'."
                )
            logger.warning(
                "A checkpointer of another type is in use; its writes may not be atomic."
            )
        if has_unrepeatable_order(self.data_loader):
            logger.warning(
                "With 'num_workers', the order of the data differs from run to run, so neither a "
                "repeat nor --recover is exact. Remove the key if you need them to be."
            )

    @classmethod
    def from_partial_objects(cls, **kwargs: Any) -> Trainer:
        # Schedulers are built from the loader's length, on which all workers must agree.
        batches_per_step = kwargs.get("num_gradient_accumulation_steps", 1)
        kwargs["data_loader"] = _as_feed(kwargs["data_loader"], batches_per_step)
        # The host's check refuses sound pretrained models, such as ALBERT and BLOOM.
        kwargs.setdefault("run_confidence_checks", False)
        return super().from_partial_objects(**kwargs)

    def _stop_diverged(self, what: str, step: int) -> NoReturn:
        causes = [f"a rate that is too high (it is {highest_rate(self.optimizer)})"]
        if isinstance(self._grad_norm, bool):
            causes.append("no clipping (set grad_norm: 1.0)")
        if self._use_amp or any(p.dtype == torch.float16 for p in self.model.parameters()):
            causes.insert(0, "overflow in fp16 (use precision: 'bf16' on float32 weights)")
        if step == 1 and "loss" in what:
            causes.insert(0, "broken weights or inputs, since nothing has been updated yet")
        raise NonFiniteError(
            f"{what} is not finite at step {step} (epoch {self._epochs_completed}). The likely "
            f"cause is {', or '.join(causes)}. Earlier checkpoints are intact."
        )

    def _forward(self, batch: TensorDict, is_shared: bool, syncs: bool) -> Dict[str, Any]:
        with ExitStack() as stack:
            if is_shared:
                stack.enter_context(workers.alone())
            if self._distributed and not syncs:
                stack.enter_context(self._pytorch_model.no_sync())
            if self._autocast_type is not None:
                stack.enter_context(torch.autocast(self.cuda_device.type, self._autocast_type))
            return self._pytorch_model(**batch)

    def backward(self, loss: torch.Tensor) -> None:
        with torch.autocast(self.cuda_device.type, enabled=False):  # the host's loop may have it on
            (loss if self._scaler is None else self._scaler.scale(loss)).backward()

    def _may_drop_graph(self) -> bool:
        """Whether no callback or subclass can want the loss before its backward pass."""
        plain = (TrainerCallback.on_backward, StepEnd.on_backward)
        return type(self).batch_outputs is FinetuneTrainer.batch_outputs and all(
            getattr(callback.on_backward, "__func__", None) in plain for callback in self._callbacks
        )

    def batch_outputs(self, batch: TensorDict, for_training: bool) -> Dict[str, torch.Tensor]:
        turn = batch if isinstance(batch, Turn) else Turn([batch], False, 0, 1)
        step = self._total_batches_completed + 1
        share = 1 / workers.worker_count() if turn.is_shared else 1
        for index, one in enumerate(turn.batches, 1):
            is_final = index == len(turn.batches)
            if for_training:
                worker = None if turn.is_shared else workers.rank()
                seed_everything(self.progress.seed, step, turn.index, index, worker)
                if hasattr(self.model, "mask_seed"):
                    self.model.mask_seed = derive_seed(self.progress.seed, step)
            syncs = not for_training or (is_final and turn.index == turn.count - 1)
            outputs = self._forward(one, turn.is_shared, syncs)
            if outputs.get("loss") is None:
                if for_training:
                    raise RuntimeError("The model's output has no 'loss', so it cannot train.")
                continue
            value, weight = outputs["loss"].item(), batch_weight(one, outputs) * share
            if not math.isfinite(value):
                self._stop_diverged("The loss" if for_training else "Validation", step)
            if not for_training:
                self.progress.validation.add(Totals(value * weight, weight))
                continue
            factor = self._weights.add(value, weight, input_tokens(one) * share, turn.count)
            # The weight rides on the graph, so it holds whichever callback runs the backward pass.
            outputs["loss"] = outputs["loss"].float().clone()
            outputs["loss"].register_hook(lambda gradient, factor=factor: gradient * factor)
            if not is_final:
                self.backward(outputs["loss"])
        if for_training and turn is batch and self._speedups and self._may_drop_graph():
            # The host would hold the graph through the next forward pass, and its many small
            # nodes would keep the freed activations' memory in pieces too small to use again.
            self.backward(outputs["loss"])
            outputs = {k: v.detach() if torch.is_tensor(v) else v for k, v in outputs.items()}
            outputs["loss"].requires_grad_()  # so that the host's backward pass does nothing
        return outputs

    def rescale_gradients(self) -> Optional[float]:
        weights, self._weights = self._weights, StepWeights()
        self.progress.step, factor = weights.finish()
        if self._scaler is not None:
            self._scaler.unscale_(self.optimizer)
        if self.model._regularizer is not None:
            gradients.scale(gradients.gradient_values(self.model), factor)
            self.progress.step.penalty, factor = gradients.add_penalty(self.model) or 0.0, 1.0
        values = gradients.gradient_values(self.model)
        norm = gradients.total_norm(values) * factor
        if not math.isfinite(norm):
            # A scaler finds its scale by overflowing now and then, and skips those steps.
            named = [(name, p.grad) for name, p in self.model.named_parameters()]
            culprit = gradients.first_non_finite(named)
            if culprit and self._scaler is not None and self._scaler.get_scale() > 1:
                return None
            what = f"The gradient of {culprit}" if culprit else "The gradient's norm"
            self._stop_diverged(what, self._total_batches_completed + 1)
        if not isinstance(self._grad_norm, bool):
            factor *= min(1.0, self._grad_norm / (norm + 1e-6))
        if self._is_adam_fused and self._scaler is None and self._grad_clipping is None and factor:
            # The kernel divides by this as it reads each gradient, which saves a pass over them.
            divisor = torch.tensor(1 / factor, device=self.cuda_device)
            self.optimizer.grad_scale = None if factor == 1 else divisor
        else:
            gradients.scale(values, factor)
        return None if self._grad_norm is False else norm

    def _train_epoch(self, epoch: int) -> Dict[str, float]:
        self.data_loader.place = (self.progress.seed, "training", epoch)
        metrics = super()._train_epoch(epoch)
        if epoch < self._start_after_epochs_completed:
            return metrics
        if not self.progress.epoch.steps:
            raise ConfigurationError("The training data gave no batch. Check 'train_data_path'.")
        if "loss" not in metrics:  # recovered after the epoch's last step, which the host skips
            metrics.update(self.model.get_metrics(reset=True))
        return {**metrics, **self.progress.describe(self.progress.epoch)}

    def _validation_loss(self, epoch: int) -> Tuple[float, Optional[float], float]:
        self._validation_data_loader.place = (self.progress.seed, "validation", epoch)
        self.progress.validated_epochs.append(epoch)
        totals = self.progress.validation = Totals()
        _, penalty, _ = super()._validation_loss(epoch)
        # The host sums both over the workers, and divides.
        return totals.weighted_loss, penalty, float(totals.weight)

    def _validate_before_training(self) -> None:
        with torch.no_grad():
            loss, _, weight = self._validation_loss(-1)
        metrics = self.model.get_metrics(reset=True)
        metrics["loss"] = Totals(*workers.total([loss, weight])).loss
        self.progress.initial_metrics = {f"initial_validation_{k}": v for k, v in metrics.items()}
        logger.info(f"Validation before training: {metrics}")

    def _try_train(self) -> Tuple[Dict[str, Any], int]:
        if self._validates_first and not self.progress.initial_metrics:
            self._validate_before_training()
        with nullcontext() if self._checkpointer is None else self.interrupts.deferred():
            _, epoch = super()._try_train()
        # The same even if a recovery found no epoch left to run.
        return dict(self.progress.last_epoch_metrics), epoch

    def _check_weights(self) -> None:
        culprit = gradients.first_non_finite(self.model.named_parameters())
        if culprit is not None:
            self._stop_diverged(f"The weight {culprit}", self._total_batches_completed)

    def get_checkpoint_state(self) -> Optional[TrainerCheckpoint]:
        self._check_weights()
        self.progress.gather()
        state = super().get_checkpoint_state()
        if state is not None and self._moving_average is not None:
            state.trainer_state["moving_average"]["parameters"] = []  # the model's state has them
        return state

    def _save_model_state(self, path: str) -> None:
        self._check_weights()
        point = (self._epochs_completed, self._batches_in_epoch_completed)
        is_atomic = isinstance(self._checkpointer, AtomicCheckpointer)
        if is_atomic and self._moving_average is None and self._checkpointer.weights_at(point):
            try:
                with atomically(path) as partial:
                    os.link(self._checkpointer.weights_at(point), partial)
                return
            except OSError:
                pass  # not every file system has hard links
        save_atomically(self.model.state_dict(), path)

    def _maybe_restore_checkpoint(self) -> None:
        if self._primary:
            remove_partial_files(Path(self._serialization_dir))
        average = self._moving_average
        if average is None:
            super()._maybe_restore_checkpoint()
        else:
            live = average._parameters
            super()._maybe_restore_checkpoint()
            average._parameters = live  # the host swaps in copies, which no longer train
            for copies in (average._shadows, average._backups):
                copies.update({name: copies[name].to(weight.device) for name, weight in live})
        if self._metric_tracker.should_stop_early():
            self._num_epochs: int = self._start_after_epochs_completed
        # The host counts validations, not epochs, which differ if some epochs have none.
        self._metric_tracker.best_epoch = self.progress.last_epoch_metrics.get("best_epoch")
        self._restore_best_weights()
        if getattr(self._validation_data_loader, "batches_per_epoch", None):
            for epoch in self.progress.validated_epochs:  # such a loader goes on where it left off
                self._validation_data_loader.place = (self.progress.seed, "validation", epoch)
                all(True for _ in self._validation_data_loader)

    def _restore_best_weights(self) -> None:
        """The host writes best.th after the epoch's checkpoint, so a crash can come between."""
        best = os.path.join(self._serialization_dir, "best.th")
        epochs, steps = (
            self._start_after_epochs_completed,
            self._start_after_batches_in_epoch_completed,
        )
        self._best_model_filename = best if epochs and os.path.exists(best) else None
        if not (
            epochs and not steps and self.progress.last_epoch_metrics["best_epoch"] == epochs - 1
        ):
            return
        self._best_model_filename = best
        if self._primary:
            self._finalize_model()  # swaps in the moving average, if there is one
            save_atomically(self.model.state_dict(), best)
            if self._moving_average is not None:
                self._moving_average.restore()
        workers.wait_for_all()


def _signature_with_host_keys() -> inspect.Signature:
    """AllenNLP reads config keys from the signature: here the host's, and this trainer's own."""
    host = inspect.signature(GradientDescentTrainer.from_partial_objects.__func__).parameters
    own = inspect.signature(FinetuneTrainer.__init__).parameters
    keys = [p for p in host.values() if p.kind != p.VAR_KEYWORD]
    keys = [p.replace(default=False) if p.name == "run_confidence_checks" else p for p in keys]
    return inspect.Signature(keys + [p for p in own.values() if p.kind == p.KEYWORD_ONLY])


vars(FinetuneTrainer)["from_partial_objects"].__func__.__signature__ = _signature_with_host_keys()
