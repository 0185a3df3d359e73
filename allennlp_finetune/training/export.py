"""The `export_transformer` callback."""

import logging
from pathlib import Path
from typing import Any, Dict, Optional

from allennlp.nn.util import read_state_dict
from allennlp.training import GradientDescentTrainer
from allennlp.training.callbacks import TrainerCallback

from allennlp_finetune.exporting.exportable import find_exportable
from allennlp_finetune.exporting.folder import check_destination, export
from allennlp_finetune.registration import CheckedKeys, register, require
from allennlp_finetune.training.attachment import AttachedCallback
from allennlp_finetune.training.loop.gradients import first_non_finite
from allennlp_finetune.training.parallel import workers

logger = logging.getLogger(__name__)


@register(TrainerCallback, "export_transformer")
class ExportTransformer(CheckedKeys, AttachedCallback):
    """Keeps a Hugging Face folder of the model being trained, with the best weights at the end."""

    def __init__(
        self,
        serialization_dir: str,
        directory: str = "transformer",
        every_steps: int = 10000,
        adapter_only: bool = False,
        module: Optional[str] = None,
    ) -> None:
        super().__init__(serialization_dir)
        require(every_steps >= 0, "every_steps", every_steps, "at least 0 (0 for never)")
        self.directory = Path(serialization_dir, Path(directory).expanduser())
        self._every_steps = every_steps
        self._adapter_only = adapter_only
        self._module = module
        self._exported_step: Optional[int] = None

    def attach(self, trainer: GradientDescentTrainer) -> None:
        super().attach(trainer)
        check_destination(self.directory)
        self._exportable = find_exportable(trainer.model, self._module, self._adapter_only)

    def _export(self) -> None:
        broken = first_non_finite(self._exportable.transformer.named_parameters())
        if broken is not None:
            logger.warning(f"{broken} is not finite, so {self.directory} is left as it was.")
        else:
            # Inside the group, transformers would write on the first node only.
            with workers.outside_process_group():
                export(self._exportable, self.directory, self._adapter_only)

    def on_batch(
        self,
        trainer: GradientDescentTrainer,
        *args: object,
        is_training: bool,
        is_primary: bool = True,
        **kwargs: object,
    ) -> None:
        is_due = self._every_steps and trainer._total_batches_completed % self._every_steps == 0
        if is_training and is_primary and is_due:
            self._refresh()

    def _refresh(self) -> None:
        if self._exported_step != self.trainer._total_batches_completed:
            self._export()
            self._exported_step = self.trainer._total_batches_completed

    def on_validation(
        self, trainer: GradientDescentTrainer, is_primary: bool = True, **kwargs: object
    ) -> None:
        if is_primary:
            self._refresh()

    def on_epoch(
        self,
        trainer: GradientDescentTrainer,
        *args: object,
        is_primary: bool = True,
        **kwargs: object,
    ) -> None:
        if is_primary:
            self._refresh()

    def on_end(
        self,
        trainer: GradientDescentTrainer,
        metrics: Optional[Dict[str, Any]] = None,
        epoch: Optional[int] = None,
        is_primary: bool = True,
        **kwargs: object,
    ) -> None:
        if metrics is None or not is_primary:
            return  # a run that crashed keeps its last export
        # After a recovery, the weights in memory need not be the best ones.
        best = Path(self.serialization_dir, "best.th")
        if best.exists():
            trainer.model.load_state_dict(read_state_dict(best))
        self._export()
        logger.info(f"The best weights are exported to {self.directory}")
