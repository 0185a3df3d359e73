"""The `finetune` trainer: its config, and its loop over epochs, steps and validations."""

import dataclasses
import datetime
import inspect
import itertools
import logging
import os
import random
import time
from contextlib import ExitStack, nullcontext, suppress
from typing import (
    Any,
    Callable,
    ContextManager,
    Dict,
    Iterator,
    Optional,
    Sized,
    Tuple,
    Union,
    cast,
)

import torch
from allennlp.common import util as common_util
from allennlp.common.checks import ConfigurationError
from allennlp.data import DataLoader, TensorDict
from allennlp.models import Model
from allennlp.training import Checkpointer, GradientDescentTrainer, Trainer
from allennlp.training.trainer import TrainerCheckpoint

from allennlp_finetune.console import CONSOLES, LOG_ONLY
from allennlp_finetune.defaults import Defaults
from allennlp_finetune.modeling.placement import is_empty
from allennlp_finetune.registration import CheckedKeys, register, require, require_choice
from allennlp_finetune.training import narration, run_folder
from allennlp_finetune.training.assembly import assemble
from allennlp_finetune.training.checks import check_finetune_setup, check_schedule_length
from allennlp_finetune.training.data_checks import separate_loaders
from allennlp_finetune.training.freezing.cache import CACHE_LIMIT_GB, FrozenCache
from allennlp_finetune.training.freezing.modes import FrozenInEvalMode
from allennlp_finetune.training.length import RunLength, count_steps
from allennlp_finetune.training.loaders import pin_data
from allennlp_finetune.training.loop import schedules, step, validation
from allennlp_finetune.training.loop.batches import Step, steps_of
from allennlp_finetune.training.loop.checkpointer import AtomicCheckpointer
from allennlp_finetune.training.loop.checkpoints import Checkpoints
from allennlp_finetune.training.loop.divergence import NonFiniteError
from allennlp_finetune.training.loop.progress import Progress
from allennlp_finetune.training.loop.progress_bar import ProgressBar
from allennlp_finetune.training.loop.seeding import derive_seed
from allennlp_finetune.training.loop.sharded_checkpointer import ShardedCheckpointer
from allennlp_finetune.training.loop.signals import Stops
from allennlp_finetune.training.loop.state import TrainingState
from allennlp_finetune.training.loop.table_rows import TableRows, tables_of
from allennlp_finetune.training.loop.weighting import Totals
from allennlp_finetune.training.parallel import parallel_of
from allennlp_finetune.training.recorder import RunRecorder
from allennlp_finetune.training.tuning import PRECISIONS, allows_speedups, check_precision, tune

__all__ = ["FinetuneTrainer", "NonFiniteError"]

logger = logging.getLogger(__name__)

_STOCK_EPOCHS = 20


def _with_stock_keys(constructor: Callable[..., Trainer]) -> Callable[..., Trainer]:
    """AllenNLP reads config keys from the signature, so this adds the stock trainer's to it."""
    stock = inspect.signature(GradientDescentTrainer.from_partial_objects.__func__).parameters
    keys = {**stock, **inspect.signature(constructor).parameters}
    del keys["kwargs"]
    first, *rest = keys.values()
    named = [key.replace(kind=key.KEYWORD_ONLY) for key in rest]
    vars(constructor)["__signature__"] = inspect.Signature([first, *named])
    return constructor


def _measure_length(loader: DataLoader, keys: Dict[str, Any]) -> RunLength:
    for key in (
        "num_epochs",
        "num_gradient_accumulation_steps",
        "max_steps",
        "min_steps_per_epoch",
        "validate_every_steps",
    ):
        require(keys.get(key) is None or keys[key] >= 1, key, keys.get(key), "at least 1")
    epochs = keys.get("num_epochs") or (None if keys.get("max_steps") else _STOCK_EPOCHS)
    pin_data(loader)
    defaults = Defaults.of(keys.get("serialization_dir"))
    separate_loaders(loader, keys.get("validation_data_loader"), defaults)
    steps = count_steps(loader, keys.get("num_gradient_accumulation_steps", 1), max)
    length = RunLength(epochs, steps, keys.get("max_steps"), keys.get("validate_every_steps"))
    return length.with_long_epochs(keys.get("min_steps_per_epoch"), defaults)


@register(Trainer, "finetune", constructor="from_partial_objects")
class FinetuneTrainer(CheckedKeys, GradientDescentTrainer):
    """Weights batches by their targets, trains by epochs or steps, and resumes exactly."""

    _checkpointer: Optional[Checkpointer]
    _epochs_completed: int

    @classmethod
    @_with_stock_keys
    def from_partial_objects(
        cls,
        *,
        num_epochs: Optional[int] = None,
        max_steps: Optional[int] = None,
        min_steps_per_epoch: Optional[int] = None,
        validate_every_steps: Optional[int] = None,
        validate_first: bool = False,
        precision: Optional[str] = None,
        speedups: bool = True,
        console: str = "brief",
        initial_weights: Optional[str] = None,
        frozen_in_eval_mode: bool = False,
        cache_frozen: Any = False,
        cache_frozen_limit_gb: float = CACHE_LIMIT_GB,
        # That check refuses sound pretrained models, such as ALBERT and BLOOM.
        run_confidence_checks: bool = False,
        **kwargs: Any,
    ) -> Trainer:
        require_choice("console", console, CONSOLES)  # the command has already acted on it
        if initial_weights is not None and not is_empty(kwargs["model"]):
            run_folder.load_weights(kwargs["model"], initial_weights, kwargs["serialization_dir"])
        kwargs.update(
            num_epochs=num_epochs, max_steps=max_steps, validate_every_steps=validate_every_steps
        )
        length = _measure_length(
            kwargs["data_loader"], {**kwargs, "min_steps_per_epoch": min_steps_per_epoch}
        )
        if kwargs.get("learning_rate_scheduler") is not None:
            scheduler = schedules.sized_for(kwargs["learning_rate_scheduler"], length)
            kwargs["learning_rate_scheduler"] = scheduler
        return super().from_partial_objects(
            length=length,
            validate_first=validate_first,
            precision=precision,
            speedups=speedups,
            frozen_in_eval_mode=frozen_in_eval_mode,
            cache_frozen=cache_frozen,
            cache_frozen_limit_gb=cache_frozen_limit_gb,
            run_confidence_checks=run_confidence_checks,
            **kwargs,
        )

    def __init__(
        self,
        model: Model,
        optimizer: torch.optim.Optimizer,
        data_loader: DataLoader,
        *,
        precision: Optional[str] = None,
        validate_first: bool = False,
        speedups: bool = True,
        max_steps: Optional[int] = None,
        validate_every_steps: Optional[int] = None,
        length: Optional[RunLength] = None,
        frozen_in_eval_mode: bool = False,
        cache_frozen: Union[bool, str] = False,
        cache_frozen_limit_gb: float = CACHE_LIMIT_GB,
        **kwargs: Any,
    ) -> None:
        """`length` is for `from_partial_objects`, which has sized the scheduler by it."""
        precision = precision or ("fp16" if kwargs.get("use_amp") else "fp32")
        require_choice("precision", precision, PRECISIONS)
        check_precision(precision, model, kwargs.get("use_amp", False))
        limits = {"max_steps": max_steps, "validate_every_steps": validate_every_steps}
        self._run_length = length or _measure_length(data_loader, {**kwargs, **limits})
        # A sampler may draw random numbers for its length, and released runs' seeds follow those.
        for loader in (kwargs.get("validation_data_loader"), None if length else data_loader):
            with suppress(TypeError):  # None, or a lazy loader
                len(cast(Sized, loader))
        kwargs.setdefault("run_confidence_checks", False)
        kwargs.update(use_amp=precision == "fp16", num_epochs=self._run_length.epochs or max_steps)
        super().__init__(model, optimizer, data_loader, **kwargs)
        check_finetune_setup(self, validate_first)
        self._precision = precision
        self._validates_first = validate_first
        self._speedups = speedups and allows_speedups(model)
        self._is_adam_fused = tune(model, optimizer, self._speedups)
        self._table_rows = TableRows(
            [] if self._needs_dense_gradients else tables_of(model, optimizer)
        )
        #: What the gradients have yet to be multiplied by, when `rescale_gradients` is called.
        self._gradient_factor = 1.0
        #: Their norm before that, if it is known.
        self._gradient_norm: Optional[float] = None
        # Masks must be the same on every worker, and the config's seeds decide them.
        self.progress = Progress(derive_seed(random.getrandbits(64), torch.initial_seed()))
        if kwargs.get("enable_default_callbacks", True) and not any(
            isinstance(callback, RunRecorder) for callback in self._callbacks
        ):
            self._callbacks.append(RunRecorder(self._serialization_dir))
        self._parallel = parallel_of(self)
        if type(self._checkpointer) is Checkpointer and self._parallel.is_sharded:
            self._checkpointer = ShardedCheckpointer(self._checkpointer, self)
        elif type(self._checkpointer) is Checkpointer:
            self._checkpointer = AtomicCheckpointer(self._checkpointer)
        self._progress_bar = ProgressBar(self)
        self._checkpoints = Checkpoints(self)
        self._stops = Stops(self._checkpoints.save_on_stop)
        self._is_cut_short = False
        self._frozen_cache = FrozenCache(self, cache_frozen, cache_frozen_limit_gb)
        self._sets_frozen_modes = frozen_in_eval_mode or bool(cache_frozen)
        assemble(self)
        schedules.fit_to_max_steps(self._learning_rate_scheduler, self._run_length, None)
        self._training_state = TrainingState(self)
        check_schedule_length(self)
        narration.say_what_trains(self)

    def train(self) -> Dict[str, Any]:
        if self._num_epochs != (self._run_length.epochs or self._run_length.max_steps):
            # A program may set this before it calls `train`, as it can on the stock trainer.
            self._run_length = dataclasses.replace(self._run_length, num_epochs=self._num_epochs)
        with ExitStack() as stack:
            if not self._distributed:  # workers share the lock of the process that started them
                stack.enter_context(run_folder.locked(self._serialization_dir))
            if self.cuda_device.type == "cuda":  # some kernels run on the current device
                stack.enter_context(torch.cuda.device(self.cuda_device))
            return super().train()  # restores a checkpoint, and calls `on_start` and `on_end`

    def _try_train(self) -> Tuple[Dict[str, Any], int]:
        self._started_at, self._is_cut_short = time.time(), False
        with ExitStack() as stack:
            if self._sets_frozen_modes:
                stack.callback(FrozenInEvalMode(self.model).remove)
            stack.enter_context(self._frozen_cache.opened())
            if self._checkpointer is not None:
                stack.enter_context(self._stops.deferring_signals())
            self._training_state.catch_up()
            self._checkpoints.save_best_weights()
            with self._progress_bar.shown():
                if self._validates_first and not self.progress.initial_metrics:
                    validation.validate_before_training(self)
                while self._has_epoch_to_run():
                    self._close_epoch(self._train_epoch(self._epochs_completed))
        self._checkpoints.load_best_weights()
        narration.say_how_it_ended(self)
        metrics = {**self.progress.initial_metrics, **self.progress.metrics}
        return metrics, metrics["epoch"]

    def _train_epoch(self, epoch: int) -> Dict[str, float]:
        logger.info(f"Epoch {epoch}", extra=LOG_ONLY)
        memory = narration.peak_memory()
        self._progress_bar.start_epoch()
        self._pytorch_model.train()
        self._frozen_cache.follow_weights()  # a callback may have changed a frozen one
        self._validate_if_due()  # a recovered run may have died in this validation
        done = self._batches_in_epoch_completed
        if epoch and not done:
            schedules.follow_longer_epochs(self)
        for batches in itertools.islice(self._epoch_steps(epoch), done, None):
            if self._is_out_of_steps() or self._is_out_of_patience():
                self._stops.stop_if_wanted()
                self._cut_epoch_short()
                break
            self._train_step(batches)
            self._checkpoints.save_if_due()
            self._validate_if_due()
        else:
            self._stops.stop_if_wanted()
        if not self.progress.epoch.steps:
            raise ConfigurationError("The training data gave no batch. Check 'train_data_path'.")
        self._checkpoints.save_until_epoch_is_closed()
        self._training_state.check_data()
        metrics = self.model.get_metrics(reset=True)
        return {**metrics, **self.progress.describe(self.progress.epoch), **memory}

    def _train_step(self, batches: Step) -> None:
        accumulated = step.accumulate(self, batches)
        norm = step.update(self, accumulated)
        step.notify(self, batches, accumulated, norm)
        narration.warn_if_past_the_schedule(self)

    def _validate_if_due(self) -> None:
        every = self._run_length.validate_every_steps
        is_due = every is not None and self._total_batches_completed % every == 0
        if is_due and self._should_validate_this_epoch and self._batches_in_epoch_completed:
            self._validate_between_steps()
            self._checkpoints.save_best_weights()

    def _validate_between_steps(self) -> None:
        if self._validation_data_loader is None or self.progress.is_validated:
            return
        self._checkpoints.save_unless_saved()
        with validation.training_set_aside(self):
            score = validation.validate(self)
        schedules.step_on_plateau(self, score)

    def _cut_epoch_short(self) -> None:
        """The last checkpoint stays inside the epoch, so that a longer run can go on from there."""
        self._is_cut_short = True
        self._validate_between_steps()
        self._checkpoints.save()

    def _close_epoch(self, training_metrics: Dict[str, float]) -> None:
        epoch, progress, tracker = self._epochs_completed, self.progress, self._metric_tracker
        by_step = self._run_length.validate_every_steps is not None
        is_last = self._is_out_of_steps() or epoch + 1 == self._run_length.num_epochs
        is_due = is_last if by_step else self._should_validate_this_epoch or self._is_out_of_steps()
        score = None
        if is_due and self._validation_data_loader is not None and not progress.is_validated:
            score = validation.validate(self)
        if not tracker._epoch_number and (is_last or self._validation_data_loader is None):
            progress.note_best(epoch, {})  # with nothing to go by, the latest weights are the best
        duration = datetime.timedelta(seconds=time.time() - self._started_at)
        progress.note_epoch(epoch, training_metrics, str(duration))
        narration.say_how_epoch_went(self, training_metrics)
        if self._primary:
            path = os.path.join(self._serialization_dir, f"metrics_epoch_{epoch}.json")
            common_util.dump_metrics(path, progress.metrics)

        schedules.end_epoch(self, score)
        for callback in self._callbacks:
            callback.on_epoch(self, metrics=progress.metrics, epoch=epoch, is_primary=self._primary)

        if self._is_cut_short:
            self._checkpoints.note_weights_may_have_changed()
        else:
            self._epochs_completed, self._batches_in_epoch_completed = epoch + 1, 0
            progress.epoch = Totals()
            self._checkpoints.save_if_due()
        self._checkpoints.save_best_weights()

    def _is_out_of_steps(self) -> bool:
        return self._total_batches_completed == self._run_length.max_steps

    def _is_out_of_patience(self) -> bool:
        return self.progress.is_validated and self._metric_tracker.should_stop_early()

    def _is_at_limit(self) -> bool:
        return self._is_out_of_steps() or self._epochs_completed == self._run_length.num_epochs

    def _has_epoch_to_run(self) -> bool:
        if self._batches_in_epoch_completed:  # recovered inside an epoch, or stopped inside it
            return not self._is_cut_short
        is_stopped = self._epochs_completed > 0 and self._metric_tracker.should_stop_early()
        return not (self._is_at_limit() or is_stopped)

    def _epoch_steps(self, epoch: int) -> Iterator[Step]:
        place = (self.progress.seed, "training", epoch)
        size = self._num_gradient_accumulation_steps
        with self._stops.deferring_errors():
            self._training_state.check_data()
        places = [place, *((*place, "again", n) for n in range(1, self._run_length.passes))]
        return itertools.chain.from_iterable(
            steps_of(self.data_loader, size, one, self.cuda_device, self._stops) for one in places
        )

    def _autocast(self) -> ContextManager[object]:
        dtype = PRECISIONS[self._precision]
        return nullcontext() if dtype is None else torch.autocast(self.cuda_device.type, dtype)

    def batch_outputs(self, batch: TensorDict, for_training: bool) -> Dict[str, torch.Tensor]:
        """The forward pass alone. The regulariser's penalty is added once a step."""
        with self._autocast():  # for `plan` and `find-lr`, which call this outside the loop
            return self._pytorch_model(**batch)

    def backward(self, loss: torch.Tensor) -> None:
        (loss if self._scaler is None else self._scaler.scale(loss)).backward()

    def rescale_gradients(self) -> Optional[float]:
        return step.rescale(self)

    @property
    def _needs_dense_gradients(self) -> bool:
        is_plain = self._is_adam_fused and self._folds_gradient_factor and not self._distributed
        return not is_plain or self._grad_clipping is not None or self._scaler is not None

    @property
    def _folds_gradient_factor(self) -> bool:
        """A subclass that looks at the gradients must find them already scaled."""
        return all(
            getattr(getattr(self, name), "__func__", None) is getattr(FinetuneTrainer, name)
            for name in ("rescale_gradients", "clip_gradient")
        )

    def _validation_loss(self, epoch: int) -> Tuple[float, Optional[float], float]:
        return validation.summed_loss(self, epoch)

    def get_checkpoint_state(self) -> Optional[TrainerCheckpoint]:
        self._checkpoints.check_weights()
        return self._training_state.capture()

    def _maybe_restore_checkpoint(self) -> None:
        self._checkpoints.restore()

    def _save_model_state(self, path: str) -> None:
        self._checkpoints.save_weights(path)

    def _finalize_best_model_state(self) -> None:
        """best.th is always whole, so there are no shards to join."""
