"""One progress bar for the whole run, which fits 80 columns."""

import math
import shutil
from contextlib import contextmanager
from typing import TYPE_CHECKING, Iterator, Optional

from allennlp.common import Tqdm
from allennlp.common import logging as common_logging
from tqdm import tqdm

from allennlp_finetune.console import pinned_below_the_log
from allennlp_finetune.training.loaders import count_batches

if TYPE_CHECKING:
    from allennlp_finetune.training.trainer import FinetuneTrainer

_FORMAT = "step {n_fmt}/{total_fmt} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
_FORMAT_WITHOUT_END = "step {n_fmt}, {elapsed} so far{postfix}"


class ProgressBar:
    """Draws nothing outside `shown`, or on any worker but the primary."""

    def __init__(self, trainer: "FinetuneTrainer") -> None:
        self._trainer = trainer
        self._bar: Optional[tqdm] = None

    @contextmanager
    def shown(self) -> Iterator[None]:
        trainer = self._trainer
        if not trainer._primary:
            yield
            return
        total = trainer._run_length.steps or trainer._run_length.max_steps
        bar = Tqdm.tqdm(
            total=total,
            initial=trainer._total_batches_completed,
            bar_format=_FORMAT if total else _FORMAT_WITHOUT_END,
            ncols=min(80, shutil.get_terminal_size().columns) - 1,
            mininterval=10 if common_logging.FILE_FRIENDLY_LOGGING else 0.1,
            miniters=0,
            smoothing=0.05,
            leave=True,
            delay=0,
            disable=False,
        )
        self._bar = bar
        try:
            with bar, pinned_below_the_log(bar):
                yield
                bar.set_postfix_str("", refresh=False)
        finally:
            self._bar = None

    def start_epoch(self) -> None:
        """An epoch need not be as long as the first: a callback may change the batch size."""
        trainer, length = self._trainer, self._trainer._run_length
        if self._bar is None or length.num_epochs is None or not trainer._epochs_completed:
            return
        batches = count_batches(trainer.data_loader)
        if batches is not None:
            per_epoch = length.passes * math.ceil(
                batches / trainer._num_gradient_accumulation_steps
            )
            before = trainer._total_batches_completed - trainer._batches_in_epoch_completed
            total = before + per_epoch * (length.num_epochs - trainer._epochs_completed)
            self._bar.total = min(total, length.max_steps or total)

    def show_step(self, step: int, metrics: dict[str, float]) -> None:
        if self._bar is None:
            return
        rate = f", lr {metrics['learning_rate']:.1e}" if "learning_rate" in metrics else ""
        self._bar.set_postfix_str(f"loss {metrics['loss']:.4g}{rate}", refresh=False)
        if self._bar.total:
            self._bar.total = max(self._bar.total, step)
        self._bar.update(step - self._bar.n)

    def show_validation(self, batches: int) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"validating, batch {batches}", refresh=False)
            self._bar.update(0)
