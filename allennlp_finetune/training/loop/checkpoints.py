"""When the loop saves: as the checkpointer's settings say, and before anything that may fail."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Optional

from allennlp_finetune.atomic import atomically, remove_partial_files
from allennlp_finetune.training.loop.checkpointer import AtomicCheckpointer, Point, save_atomically
from allennlp_finetune.training.loop.divergence import diverged
from allennlp_finetune.training.loop.validation import averaged_weights
from allennlp_finetune.training.parallel import workers

if TYPE_CHECKING:
    from allennlp_finetune.training.trainer import FinetuneTrainer

logger = logging.getLogger(__name__)


class Checkpoints:
    """Every worker calls each method."""

    def __init__(self, trainer: "FinetuneTrainer") -> None:
        self._trainer = trainer
        self._best = os.path.join(trainer._serialization_dir, "best.th")

    @property
    def _point(self) -> Point:
        return self._trainer._epochs_completed, self._trainer._batches_in_epoch_completed

    @property
    def _atomic(self) -> Optional[AtomicCheckpointer]:
        checkpointer = self._trainer._checkpointer
        return checkpointer if isinstance(checkpointer, AtomicCheckpointer) else None

    def _saved_weights(self) -> Optional[str]:
        return None if self._atomic is None else self._atomic.weights_at(self._point)

    def _is_saved(self) -> bool:
        # Only the primary knows what it has just pruned.
        is_saved = self._point == (0, 0) or self._saved_weights() is not None
        return workers.gather(is_saved)[0]

    def check_weights(self) -> None:
        trainer = self._trainer
        culprit = trainer._parallel.first_non_finite(trainer.model.named_parameters())
        if culprit is not None:
            raise diverged(trainer, f"The weight {culprit}", trainer._total_batches_completed)

    def restore(self) -> None:
        trainer = self._trainer
        if trainer._primary:
            remove_partial_files(Path(trainer._serialization_dir))
        checkpointer = trainer._checkpointer
        checkpoint = None if checkpointer is None else checkpointer.load_checkpoint()
        if checkpoint is None:
            trainer._training_state.start_over()
        else:
            trainer._training_state.restore(checkpoint)
            if trainer.progress.metrics["best_epoch"] is not None and os.path.exists(self._best):
                trainer._best_model_filename = self._best

    def save_if_due(self) -> None:
        if self._trainer._checkpointer is not None:
            self._trainer._checkpointer.maybe_save_checkpoint(self._trainer, *self._point)
        if self._atomic is not None:
            self._atomic.drop_interim(self._trainer)

    def save(self) -> None:
        if self._atomic is not None:
            self._atomic.save_to_keep(self._trainer)
        elif self._trainer._checkpointer is not None and self._point != (0, 0):
            self._trainer._checkpointer.save_checkpoint(self._trainer)

    def save_unless_saved(self) -> None:
        if not self._is_saved():
            self.save()

    def save_until_epoch_is_closed(self) -> None:
        if self._atomic is None:
            self.save()
        elif not self._is_saved():
            self._atomic.save_interim(self._trainer)

    def note_weights_may_have_changed(self) -> None:
        """Without a step, as a callback can change them. The checkpoint's are then no copy."""
        if self._atomic is not None:
            self._atomic.forget_latest()

    def save_on_stop(self) -> None:
        self.save_unless_saved()
        step = self._trainer._total_batches_completed
        if self._trainer._checkpointer is not None and step:
            logger.info(f"Stopped after step {step}, with a checkpoint. Go on with --recover.")

    def save_best_weights(self) -> None:
        """If the weights are the best so far. A recovered run asks too: it may have died here."""
        trainer = self._trainer
        if not trainer.progress.is_best:
            return
        with averaged_weights(trainer):
            trainer._save_model_state(self._best)
        workers.wait_for_all()
        trainer._best_model_filename = self._best

    def save_weights(self, path: str) -> None:
        trainer = self._trainer
        self.check_weights()
        weights, saved = trainer._parallel.state_dict(), self._saved_weights()
        if not trainer._primary:
            return
        is_whole = not (trainer._training_state.fixed_weights() or trainer._parallel.is_sharded)
        if saved is not None and is_whole and trainer._moving_average is None:
            try:
                with atomically(path) as partial:
                    os.link(saved, partial)
                return
            except OSError:
                pass  # not every file system has hard links
        save_atomically(weights, path)

    def load_best_weights(self) -> None:
        trainer = self._trainer
        if trainer.progress.is_best or trainer._best_model_filename is None:
            trainer._finalize_model()  # swaps in the moving average, if there is one
        else:
            trainer._parallel.load_weights(Path(self._best))
