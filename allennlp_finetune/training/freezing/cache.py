"""The trainer's `cache_frozen`: the frozen bottom of a transformer runs once for each row."""

import logging
import shutil
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import ContextManager, Iterator, Optional, Union

from allennlp_finetune.base import workers
from allennlp_finetune.base.registration import require
from allennlp_finetune.tasks.task import CannotCache
from allennlp_finetune.training.batches import Loaders
from allennlp_finetune.training.freezing.plan import CachePlan, plan_cache, plan_validation
from allennlp_finetune.training.freezing.states import CachedStates
from allennlp_finetune.training.hooks import Unfreezing
from allennlp_finetune.training.stepper import Stepper

logger = logging.getLogger(__name__)

CACHE_LIMIT_GB = 20.0
_OWN_FOLDER = "frozen_cache"
_NO_FOLDERS = ("", "true", "false", "True", "False")


class FrozenCache:
    def __init__(
        self,
        stepper: Stepper,
        loaders: Loaders,
        run_folder: Path,
        folder: Union[bool, str],
        limit_gb: float,
    ) -> None:
        is_valid = isinstance(folder, bool) or (
            isinstance(folder, str) and folder not in _NO_FOLDERS
        )
        require(is_valid, "cache_frozen", folder, "true, false or a folder")
        require(limit_gb > 0, "cache_frozen_limit_gb", limit_gb, "above 0")
        self._stepper, self._loaders = stepper, loaders
        self.is_wanted, self._is_own = bool(folder), folder is True
        self._folder = run_folder / _OWN_FOLDER if self._is_own else Path(str(folder)).expanduser()
        self._whole_limit = limit_gb * 1e9
        #: In bytes, for this worker.
        self.limit = self._whole_limit / workers.worker_count()
        #: By whether they serve the precision of training, or another that validation has.
        self._states: dict[bool, CachedStates] = {}

    @contextmanager
    def opened(self, unfreezing: Optional[Unfreezing]) -> Iterator[None]:
        """Around a run, whose stage and weights are restored. Every worker must call this."""
        try:
            if self.is_wanted:
                self._start(plan_cache(self._stepper, self._loaders, unfreezing, self.limit))
        except CannotCache as reason:
            logger.warning(f"'cache_frozen' is not used, because {reason}.")
        try:
            yield
        finally:
            self._states = {}
        if self._is_own:  # a run that was stopped keeps it, for --recover
            workers.wait_for_all()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, found: CachePlan) -> None:
        if not found.has_all_rows:
            logger.warning(
                f"Only {len(found.rows):,} rows fit in 'cache_frozen_limit_gb', and the rest run "
                "through the frozen blocks in each epoch. Raise it if the disk has room."
            )
        left = self.limit - found.size_within(self.limit)
        plans = found, plan_validation(found, self._stepper, self._loaders, left)
        self._states = {
            one.for_training: CachedStates(
                self._stepper, one, self._folder, self._whole_limit, most
            )
            for one, most in zip(plans, (self.limit, left))
            if one is not None
        }
        self.follow_weights()

    def follow_weights(self) -> None:
        """Have the cache of the present boundary and weights at hand."""
        for states in self._states.values():
            states.follow_weights()

    def serving(self, for_training: bool = True) -> ContextManager[None]:
        """Around one forward pass."""
        states = self._states.get(for_training or not self._stepper.validates_in_fp32)
        return nullcontext() if states is None else states.serving()
