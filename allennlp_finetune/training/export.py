"""The `export_transformer` callback."""

import logging
from pathlib import Path
from typing import Any, Dict, Optional

from allennlp.common.util import JsonDict
from allennlp.data import DataLoader
from allennlp.models import Model
from allennlp.training import GradientDescentTrainer
from allennlp.training.callbacks import TrainerCallback

from allennlp_finetune import console
from allennlp_finetune.data.cached_reader import CachedReader
from allennlp_finetune.data.reader import TransformerLanguageModelReader
from allennlp_finetune.exporting.companions import Training, left_out
from allennlp_finetune.exporting.exportable import Exportable, find_exportable
from allennlp_finetune.exporting.folder import (
    check_destination,
    check_spares_base,
    export,
    withdraw,
)
from allennlp_finetune.exporting.rehearsal import rehearse
from allennlp_finetune.exporting.verifying import SavedModelError
from allennlp_finetune.modeling.placement import is_empty
from allennlp_finetune.registration import CheckedKeys, register, require
from allennlp_finetune.training.attachment import AttachedCallback
from allennlp_finetune.training.loop.gradients import first_non_finite
from allennlp_finetune.training.loop.seeding import preserved_random_state
from allennlp_finetune.training.parallel import parallel_of, workers

logger = logging.getLogger(__name__)


def _describe(loader: DataLoader) -> str:
    is_ours = isinstance(loader.reader, CachedReader)
    return f"{loader.data_path}" + (
        f" ({loader.reader.describe(loader.data_path)})" if is_ours else ""
    )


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
        self.adapter_only = adapter_only
        self._module = module
        self._exported_step: Optional[int] = None

    def attach(self, trainer: GradientDescentTrainer) -> None:
        super().attach(trainer)
        check_destination(self.directory)
        check_spares_base(self._exportable_in(trainer.model), self.directory)
        loaders = {"Training": trainer.data_loader, "Validation": trainer._validation_data_loader}
        data = {name: _describe(one) for name, one in loaders.items() if hasattr(one, "data_path")}
        reader = getattr(trainer.data_loader, "reader", None)
        is_chat = isinstance(reader, TransformerLanguageModelReader) and (
            "chat" in reader.kinds_in(trainer.data_loader.data_path)
        )
        self._training = Training.of(reader, data, is_chat)
        whole = None if is_empty(trainer.model) else parallel_of(trainer).whole_model()
        if whole is not None:
            keys = self.directory.resolve(), self.adapter_only, self._training
            with workers.outside_process_group(), preserved_random_state():
                rehearse(self._exportable_in(whole), *keys)

    def _exportable_in(self, model: Model) -> Exportable:
        return find_exportable(model, self._module, self.adapter_only)

    def _export(self, exportable: Exportable, metrics: Optional[JsonDict] = None) -> bool:
        """With the run's metrics it is the last export, which is verified."""
        broken = first_non_finite(exportable.transformer.named_parameters())
        if broken is not None:
            logger.warning(f"{broken} is not finite, so {self.directory} is left as it was.")
            return False
        training = self._training._replace(metrics=metrics or {})
        # Inside the group, transformers would write on the first node only.
        with workers.outside_process_group(), console.saving("exporting") as advance:
            advance(0)
            export(exportable, self.directory, self.adapter_only, metrics is not None, training)
        return True

    def _refresh(self) -> None:
        """Every worker calls this, since each may hold a part of the weights."""
        if self._exported_step != self.trainer._total_batches_completed:
            self._exported_step = self.trainer._total_batches_completed
            whole = parallel_of(self.trainer).whole_model()
            if whole is not None:
                self._export(self._exportable_in(whole))

    def on_batch(
        self, trainer: GradientDescentTrainer, *args: object, is_training: bool, **kwargs: object
    ) -> None:
        is_due = self._every_steps and trainer._total_batches_completed % self._every_steps == 0
        if is_training and is_due:
            self._refresh()

    def on_validation(self, trainer: GradientDescentTrainer, **kwargs: object) -> None:
        self._refresh()

    def on_epoch(self, trainer: GradientDescentTrainer, *args: object, **kwargs: object) -> None:
        self._refresh()

    def on_end(
        self,
        trainer: GradientDescentTrainer,
        metrics: Optional[Dict[str, Any]] = None,
        epoch: Optional[int] = None,
        is_primary: bool = True,
        **kwargs: object,
    ) -> None:
        if metrics is None:
            return  # a run that crashed keeps its last export
        # After a recovery, the weights in memory need not be the best ones.
        best = Path(self.serialization_dir, "best.th")
        whole = parallel_of(trainer).whole_model(best if best.exists() else None)
        if whole is None:
            return
        exportable = self._exportable_in(whole)
        try:
            if not self._export(exportable, metrics):
                return
        except SavedModelError as error:
            if self._exported_step is not None:
                withdraw(self.directory)  # it was written in the same way, and never checked
            raise SavedModelError(
                f"The export to {self.directory} was not kept: {error.message}. The checkpoints "
                f"and best.th are intact in {self.serialization_dir}; once the cause is mended, "
                "--recover writes it again."
            ) from error
        notes = left_out(exportable, self._training, self.adapter_only)
        logger.info(
            " ".join([f"The best weights are exported to {self.directory}", "(checked).", *notes])
        )
