"""`Loop`: epochs, steps, validations and checkpoints, in their order.

Every checkpoint lies between two steps or two epochs. A recovered run does whatever is still due
there, so a validation that was cut off needs no state of its own.
"""

import datetime
import itertools
import logging
import sys
import time
from collections import deque
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Callable, Iterator

from allennlp.common import util as common_util
from allennlp.common.checks import ConfigurationError

from allennlp_finetune.base import workers
from allennlp_finetune.base.console import LOG_ONLY, describe_metrics, headline, number
from allennlp_finetune.base.defaults import Defaults
from allennlp_finetune.data.loaders import has_random_length, remembers_passes
from allennlp_finetune.training import schedules
from allennlp_finetune.training.batches import Loaders, MicroBatch, Step
from allennlp_finetune.training.checkpoint.checkpoints import Checkpoints
from allennlp_finetune.training.freezing.cache import FrozenCache
from allennlp_finetune.training.hooks import Hooks, Outputs
from allennlp_finetune.training.optimizers import highest_rate
from allennlp_finetune.training.progress_bar import ProgressBar
from allennlp_finetune.training.rehearsal import Selection, rehearsed
from allennlp_finetune.training.signals import Stops
from allennlp_finetune.training.state import Totals
from allennlp_finetune.training.stepper import Stepper, StepResult
from allennlp_finetune.training.validation import Validator

logger = logging.getLogger(__name__)


def _peak_memory() -> dict[str, float]:
    """Under the names that the stock trainer gives these. Every worker must call this."""
    peaks = {"worker": common_util.peak_cpu_memory(), "gpu": common_util.peak_gpu_memory()}
    return {
        f"{kind}_{index}_memory_MB": size / 2**20
        for kind, sizes in peaks.items()
        for index, size in sizes.items()
    }


class Loop:
    def __init__(
        self,
        stepper: Stepper,
        loaders: Loaders,
        checkpoints: Checkpoints,
        cache: FrozenCache,
        hooks: Hooks,
    ) -> None:
        self.state, self.stepper, self.loaders = stepper.state, stepper, loaders
        self.checkpoints, self.cache, self._hooks = checkpoints, cache, hooks
        self.stops, self._bar = Stops(checkpoints.save_on_stop), ProgressBar()
        self.validator = Validator(stepper, loaders, self.stops, self._forward, hooks, self._bar)
        self._task, self._is_cut_short = stepper.task, False

    def run(self, train_epoch: Callable[[int], dict[str, float]], validate_first: bool) -> None:
        """`train_epoch` is `self.train_epoch`, or what a subclass of the trainer puts around it."""
        state, self._started_at, self._is_cut_short = self.state, time.time(), False
        with ExitStack() as stack:
            stack.enter_context(self.cache.opened(self._hooks.unfreezing()))
            if self.checkpoints.checkpointer is not None:
                stack.enter_context(self.stops.deferring_signals())
            self._catch_up()
            self._hooks.on_first_step()
            self.checkpoints.save_best_weights()
            if validate_first and not state.initial_metrics:
                self._validate_before_training()
            if not state.step and self._hooks.fit_before_steps():
                self._enter_fitted_weights()
            if self.checkpoints.is_primary and not state.is_called_off:
                total = state.length.steps or state.length.max_steps
                stack.enter_context(self._bar.shown(state.step, total))
            while self._has_epoch_to_run():
                self._close_epoch(train_epoch(state.epoch))
        self.checkpoints.load_best_weights()
        if self._hooks.adjust_best_weights():
            if self.loaders.others:
                state.rescore_best(self.validator.measure_others(state.epoch))
            self.checkpoints.replace_best_weights()

    def _enter_fitted_weights(self) -> None:
        if self.loaders.validation is None:
            self.state.is_best = True
            self.state.metrics.update(best_epoch=0, best_step=0)
        else:
            self._validate()
        self.checkpoints.save_best_weights()
        if self._has_epoch_to_run():
            self._hooks.prepare_for_steps()
            self.state.is_best = False

    def train_epoch(self, epoch: int) -> dict[str, float]:
        logger.info(f"Epoch {epoch}", extra=LOG_ONLY)
        state, memory = self.state, _peak_memory()
        self.stepper.parallel.module.train()
        self.cache.follow_weights()  # a callback may have changed a frozen one
        self._validate_if_due()  # a recovered run may have died in this validation
        self._follow_length_of_epoch()
        for step in itertools.islice(self._steps(epoch), state.step_in_epoch, None):
            is_over = state.is_called_off or state.tracker.should_stop_early()
            if state.is_out_of_steps or (state.is_validated and is_over):
                self.stops.stop_if_wanted()
                # The last checkpoint stays inside the epoch, so that a longer run resumes there.
                self._is_cut_short = True
                self._validate_between_steps()
                self.checkpoints.save()
                break
            self._finish_step(step, self.stepper.train_step(step, self._forward, self._hooks))
            self.checkpoints.save_if_due()
            self._validate_if_due()
        else:
            self.stops.stop_if_wanted()
        if not state.totals.steps:
            raise ConfigurationError("The training data gave no batch. Check 'train_data_path'.")
        self.checkpoints.save_until_epoch_is_closed()
        self.checkpoints.contents.check_data()
        metrics = self._task.model.get_metrics(reset=True)
        return {**metrics, **state.describe(state.totals), **memory}

    def _forward(self, batch: MicroBatch, for_training: bool) -> Outputs:
        scope = workers.outside_process_group() if batch.is_shared else nullcontext()
        serving = self.cache.serving(for_training)
        with scope, serving, self.stepper.autocast(self.loaders.device, for_training):
            return self._hooks.forward(batch.tensors, for_training)

    def _finish_step(self, step: Step, result: StepResult) -> None:
        state, totals, unfreezing = self.state, result.totals, self._hooks.unfreezing()
        totals.seconds, state.has_penalty = (
            time.perf_counter() - step.started_at,
            result.has_penalty,
        )
        rate = highest_rate(self.stepper.optimizer)
        state.add_step(totals, rate, None if unfreezing is None else unfreezing.stage)
        metrics = {**self._task.model.get_metrics(reset=False), **state.describe(totals)}
        metrics["batch_loss"] = totals.loss
        if state.has_penalty:
            metrics["batch_reg_loss"] = totals.penalty
        self._bar.show_step(state.step, metrics)
        self._hooks.on_step(step, result.outputs, metrics, result.norm)
        # A zeroed gradient would let momentum move a weight that a recovered run leaves alone.
        self._task.model.zero_grad(set_to_none=True)
        if state.step - 1 == state.length.steps and rate == 0:
            logger.warning(
                f"The run is past the {state.length.steps:,} steps that its schedule spans, and "
                "continues at a rate of 0. Its epochs have more batches than were counted. Set "
                "'max_steps' in place of 'num_epochs', and the schedule spans the run."
            )

    def _steps(self, epoch: int) -> Iterator[Step]:
        with self.stops.deferring_errors():
            self.checkpoints.contents.check_data()
        yield from self._passes(epoch, self.stops)

    def _passes(self, epoch: int, stops: Stops) -> Iterator[Step]:
        first = (self.state.seed, "training", epoch)
        for seed in [first, *((*first, "again", n) for n in range(1, self.state.length.passes))]:
            yield from self.loaders.steps(self._task, seed, stops)

    @contextmanager
    def rehearsal(
        self, count: int, select: Selection, advance: Callable[[], object]
    ) -> Iterator[None]:
        """Before the first step, on one worker. A stop waits until the weights are put back."""

        def steps() -> Iterator[Step]:
            all_epochs = (self._passes(epoch, Stops()) for epoch in range(count))
            for step in itertools.islice(itertools.chain.from_iterable(all_epochs), count):
                if self.stops.is_wanted:
                    return
                yield step
                advance()

        with rehearsed(self.stepper, steps(), select, self._forward, self._hooks):
            yield
        self.stops.stop_if_wanted()

    def _follow_length_of_epoch(self) -> None:
        """An epoch need not be as long as the first: a callback may change the batch size."""
        state, length = self.state, self.state.length
        if not (state.epoch and length.num_epochs and (steps := self.loaders.count_steps())):
            return
        rest = (length.num_epochs - state.epoch) * length.passes * steps
        total = min(state.step - state.step_in_epoch + rest, length.max_steps or sys.maxsize)
        self._bar.expect(total)
        is_known = length.steps and not has_random_length(self.loaders.training)
        stretches = Defaults.of(self.checkpoints.folder).stretches_schedules
        if is_known and stretches and not state.step_in_epoch:
            schedules.stretch_to(self.stepper.learning_rate_scheduler, length, total)

    def _catch_up(self) -> None:
        """After `on_start`, which puts some callbacks back at the start of the run."""
        state, contents = self.state, self.checkpoints.contents
        if not contents.is_restored:
            return
        if not contents.knows_steps or remembers_passes(self.loaders.training):
            steps = sum(1 for epoch in range(state.epoch) for _ in self._steps(epoch))
            state.step = state.step if contents.knows_steps else steps + state.step_in_epoch
        if getattr(self.loaders.validation, "batches_per_epoch", None):
            for epoch in state.validated_epochs:
                deque(self.validator.steps(epoch), maxlen=0)
        contents.restore_callback_effects()

    def _has_epoch_to_run(self) -> bool:
        state = self.state
        if state.step_in_epoch:  # recovered inside an epoch, or stopped inside it
            return not self._is_cut_short
        is_over = state.is_called_off or (state.epoch > 0 and state.tracker.should_stop_early())
        return not (state.is_at_limit or is_over)

    def _close_epoch(self, training_metrics: dict[str, float]) -> None:
        state, stepper, checkpoints = self.state, self.stepper, self.checkpoints
        by_step, can_validate = (
            state.length.validate_every_steps,
            self.loaders.validation is not None,
        )
        is_last = state.is_out_of_steps or state.epoch + 1 == state.length.num_epochs
        is_due = is_last if by_step else state.should_validate or state.is_out_of_steps
        score = self._validate() if is_due and can_validate and not state.is_validated else None
        was_fitted = "best_step" in state.metrics
        if not state.validation_count and (is_last or not (can_validate or was_fitted)):
            # With nothing to go by, the latest weights are the best. Fitted ones are until the end.
            state.is_best, state.metrics["best_epoch"] = True, state.epoch
            state.metrics.update({"best_step": state.step} if was_fitted else {})

        duration = datetime.timedelta(seconds=time.time() - self._started_at)
        state.add_epoch(training_metrics, str(duration))
        if not (state.is_validated or by_step):
            self._say(f"training {describe_metrics(training_metrics, ['loss'])}")
        if checkpoints.is_primary:
            path = checkpoints.folder / f"metrics_epoch_{state.epoch}.json"
            common_util.dump_metrics(str(path), state.metrics)
        schedulers = stepper.learning_rate_scheduler, stepper.momentum_scheduler
        schedules.end_epoch(*schedulers, state, score)
        self._hooks.on_epoch(state.metrics, state.epoch)

        if self._is_cut_short:
            checkpoints.note_weights_may_have_changed()
        else:
            state.epoch, state.step_in_epoch, state.totals = state.epoch + 1, 0, Totals()
            checkpoints.save_if_due()
        checkpoints.save_best_weights()

    def _say(self, text: str) -> None:
        logger.info(f"Step {self.state.step:,} (epoch {self.state.epoch}): {text}")

    def _validate_before_training(self) -> None:
        state, metrics = self.state, self.validator.measure(-1)
        metrics.pop("reg_loss", None)
        state.validated_epochs.append(-1)
        state.initial_metrics = {f"initial_validation_{k}": v for k, v in metrics.items()}
        logger.info(f"Before training: {self._describe(metrics)}")

    def _describe(self, metrics: dict[str, float]) -> str:
        watched, names = self.state.watched_metrics, self.loaders.others
        own = {k: v for k, v in metrics.items() if not k.startswith(tuple(f"{n}_" for n in names))}
        others = (headline(name, metrics, watched) for name in names)
        parts = (f"; {key} {number(metrics[key])}" for key in others if key)
        return describe_metrics(own, watched) + "".join(parts)

    def _validate(self) -> float:
        """Gives the score, which is higher when better."""
        state, metrics = self.state, self.validator.measure(self.state.epoch)
        state.validated_epochs.append(state.epoch)
        state.add_validation(metrics)
        best = " (best)" * state.tracker.is_best_so_far()
        self._say(self._describe(metrics) + best)
        self._hooks.on_validation(metrics)
        return state.tracker.combined_score(metrics)

    def _validate_if_due(self) -> None:
        state, every = self.state, self.state.length.validate_every_steps
        if every and state.step % every == 0 and state.should_validate and state.step_in_epoch:
            self._validate_between_steps()
            self.checkpoints.save_best_weights()

    def _validate_between_steps(self) -> None:
        if self.loaders.validation is None or self.state.is_validated:
            return
        self.checkpoints.save_unless_saved()
        with self.validator.training_set_aside():
            score = self._validate()
        schedules.step_on_plateau(self.stepper.learning_rate_scheduler, self.state, score)
