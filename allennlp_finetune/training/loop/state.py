"""What a checkpoint holds beside the weights, and how a trainer is put back into that state."""

import dataclasses
import logging
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Optional

from allennlp.common import Registrable
from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.data import DataLoader
from allennlp.training.callbacks import TrainerCallback
from allennlp.training.moving_average import MovingAverage
from allennlp.training.trainer import TrainerCheckpoint

from allennlp_finetune.modeling.base import TransformerModel
from allennlp_finetune.training.length import RunLength
from allennlp_finetune.training.loaders import has_random_length
from allennlp_finetune.training.loop import migration, schedules, stock_callbacks
from allennlp_finetune.training.loop.data_identity import DataIdentity
from allennlp_finetune.training.loop.metric_state import restore_metrics, save_metrics
from allennlp_finetune.training.loop.progress import Progress
from allennlp_finetune.training.loop.resizing import take_new_length
from allennlp_finetune.training.loop.validation import validation_steps
from allennlp_finetune.training.loop.weighting import Totals
from allennlp_finetune.training.optimizer import inner_optimizers
from allennlp_finetune.training.parallel import workers
from allennlp_finetune.training.run_folder import data_changed

if TYPE_CHECKING:
    from allennlp_finetune.training.trainer import FinetuneTrainer

logger = logging.getLogger(__name__)

FORMAT = 3
# Format 2 differs only in that its weights are always whole.
_READABLE = (2, FORMAT)


def named_callbacks(callbacks: list[TrainerCallback]) -> dict[str, TrainerCallback]:
    """By registered type, or else by class. The second of a kind is `NAME#2`."""
    registered = {cls: name for name, (cls, _) in Registrable._registry[TrainerCallback].items()}
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        name = registered.get(type(callback), type(callback).__name__)
        name = name.removeprefix("allennlp_finetune.")  # as ours are called beside a namesake
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
    return named


def _setting_owners(loader: DataLoader) -> JsonDict:
    return {"loader": loader, "sampler": getattr(loader, "batch_sampler", None)}


def _loader_settings(loader: DataLoader) -> JsonDict:
    """Its plain public attributes, such as `batch_size`, which a callback may change."""
    return {
        f"{owner_name}.{name}": value
        for owner_name, owner in _setting_owners(loader).items()
        for name, value in getattr(owner, "__dict__", {}).items()
        if type(value) in (bool, int, float) and not name.startswith("_")
    }


def _restore_average(average: MovingAverage, state: JsonDict) -> None:
    """AllenNLP's would swap in copies of the weights, which never train, and stay on the CPU."""
    live = average._parameters
    average.load_state_dict(state)
    average._parameters = live
    for copies in (average._shadows, average._backups):
        copies.update({name: copies[name].to(weight.device) for name, weight in live})


class TrainingState:
    def __init__(self, trainer: "FinetuneTrainer") -> None:
        self._trainer = trainer
        self._folder = Path(trainer._serialization_dir)
        loaders = {"training": trainer.data_loader, "validation": trainer._validation_data_loader}
        self._data = {
            name: DataIdentity(loader, self._folder)
            for name, loader in loaders.items()
            if loader is not None
        }
        self._configured_loader = _loader_settings(trainer.data_loader)
        self._callback_effects: Optional[JsonDict] = None
        self._knows_steps = True

    def check_data(self) -> None:
        for identity in self._data.values():
            identity.check_unchanged()

    def _optional_parts(self) -> JsonDict:
        trainer = self._trainer
        parts = {
            "learning_rate_scheduler": trainer._learning_rate_scheduler,
            "momentum_scheduler": trainer._momentum_scheduler,
            "moving_average": trainer._moving_average,
            "scaler": trainer._scaler,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def capture(self) -> Optional[TrainerCheckpoint]:
        """Every worker calls this, and gets the checkpoint if it has a part in writing it."""
        trainer = self._trainer
        progress = {**vars(trainer.progress), "epoch": dataclasses.asdict(trainer.progress.epoch)}
        own = {
            "seed": progress.pop("seed"),
            "metrics": save_metrics(trainer.model),
            "data": {name: identity.fingerprint for name, identity in self._data.items()},
        }
        of_each_worker = workers.gather(own)
        if not (trainer._primary or trainer._parallel.is_sharded):
            return None
        loader = _loader_settings(trainer.data_loader).items() - self._configured_loader.items()
        state = {
            "version": FORMAT,
            "epochs_completed": trainer._epochs_completed,
            "batches_in_epoch_completed": trainer._batches_in_epoch_completed,
            "steps_completed": trainer._total_batches_completed,
            "length": trainer._run_length.stored(),
            "progress": progress,
            "workers": of_each_worker,
            "metric_tracker": trainer._metric_tracker.state_dict(),
            "optimizer": trainer.optimizer.state_dict(),
            "callbacks": {
                name: callback.state_dict()
                for name, callback in named_callbacks(trainer._callbacks).items()
            },
            "callback_effects": {
                "should_validate": trainer._should_validate_this_epoch,
                "model_epoch": getattr(trainer.model, "epoch", None),
                "loader": dict(loader),
            },
            **{name: part.state_dict() for name, part in self._optional_parts().items()},
        }
        if "moving_average" in state:
            state["moving_average"]["parameters"] = []  # the model's state has them
        return TrainerCheckpoint(trainer._parallel.checkpoint_weights(self.fixed_weights()), state)

    def fixed_weights(self) -> list[str]:
        """The names of those that can never change, if the model can load any of them again."""
        trainer = self._trainer
        if not isinstance(trainer.model, TransformerModel):
            return []
        optimizers = inner_optimizers(trainer.optimizer)
        held = {w for one in optimizers for group in one.param_groups for w in group["params"]}
        fixed = {w for w in trainer.model.parameters() if not w.requires_grad}
        if trainer.model.adapted is None:
            fixed -= held  # these may thaw
        return [name for name, w in trainer.model.state_dict(keep_vars=True).items() if w in fixed]

    def restore(self, checkpoint: TrainerCheckpoint) -> None:
        trainer, (weights, state) = self._trainer, checkpoint
        callbacks = named_callbacks(trainer._callbacks)
        if migration.is_format_1(state):
            state = migration.migrate(state, trainer, callbacks)
        if state["version"] not in _READABLE:
            raise ConfigurationError(
                "This checkpoint was written by another trainer, or by a later allennlp_finetune. "
                "Recover it with the trainer and the version that wrote it."
            )
        if len(state["workers"]) != workers.worker_count():
            raise ConfigurationError(
                f"This checkpoint is from {len(state['workers'])} workers. Recover with as many."
            )
        own, length = state["workers"][workers.rank()], RunLength(**state["length"])
        self._check_same_data(state, own["data"], length)
        self._restore_place(state, own)
        is_resized = length.describe_limits() != trainer._run_length.describe_limits()

        trainer._parallel.load_state_dict(weights)
        restore_metrics(trainer.model, own["metrics"], trainer.cuda_device)
        trainer._metric_tracker.load_state_dict(state["metric_tracker"])
        trainer.optimizer.load_state_dict(state["optimizer"])
        for name, part in self._optional_parts().items():
            if name == "learning_rate_scheduler":
                schedules.restore_scheduler(part, state[name], is_resized)
            elif name == "moving_average":
                _restore_average(part, state[name])
            elif state.get(name) is not None:
                part.load_state_dict(state[name])
        for name, saved in state["callbacks"].items():
            if name in callbacks:
                callbacks[name].load_state_dict(saved)
            elif saved:
                logger.warning(
                    f"The checkpoint has a state for the callback {name}, which is gone."
                )
        if is_resized:
            take_new_length(trainer, length)

    def start_over(self) -> None:
        """With no checkpoint, each call of `train` is a run of its own from the present weights."""
        trainer = self._trainer
        trainer._epochs_completed = trainer._batches_in_epoch_completed = 0
        trainer.progress.epoch, self._callback_effects = Totals(), None
        if trainer._run_length.max_steps is not None:
            trainer._total_batches_completed = 0

    def _check_same_data(self, state: JsonDict, saved: JsonDict, length: RunLength) -> None:
        changed = {
            name
            for name, identity in self._data.items()
            if saved.get(name, identity.fingerprint) != identity.fingerprint
        }
        if not state["metric_tracker"]["epoch_number"]:
            changed.discard("validation")  # nothing rests on it yet, and it may have been mended
        counts = {length.steps_per_epoch, self._trainer._run_length.steps_per_epoch} - {None}
        if len(counts) > 1 and not has_random_length(self._trainer.data_loader):
            changed.add("training")
        changed = set.union(*workers.gather(changed))
        if changed:
            point = state["epochs_completed"], state["batches_in_epoch_completed"]
            raise data_changed(f"The {' and '.join(sorted(changed))} data", self._folder, point)

    def _restore_place(self, state: JsonDict, own: JsonDict) -> None:
        trainer = self._trainer
        epochs, steps = state["epochs_completed"], state["batches_in_epoch_completed"]
        trainer._epochs_completed = trainer._start_after_epochs_completed = epochs
        trainer._batches_in_epoch_completed = steps
        trainer._start_after_batches_in_epoch_completed = steps
        trainer._total_batches_completed = state["steps_completed"] or (
            epochs * (trainer._run_length.steps_per_epoch or 0) + steps  # until `catch_up` counts
        )
        self._knows_steps = state["steps_completed"] is not None
        progress = {**state["progress"], "epoch": Totals(**state["progress"]["epoch"])}
        trainer.progress = Progress(own["seed"], **progress)
        self._callback_effects = state["callback_effects"]

    def catch_up(self) -> None:
        """After `on_start`, which puts some callbacks back at the start of the run."""
        trainer = self._trainer
        if self._callback_effects is not None:
            self._read_through_finished_epochs()
            self._restore_callback_effects(self._callback_effects)
        for callback in trainer._callbacks:
            stock_callbacks.catch_up(callback, trainer)

    def _read_through_finished_epochs(self) -> None:
        """A loader may go on where it left off, or shuffle its list in place."""
        trainer = self._trainer
        steps = sum(
            1 for epoch in range(trainer._epochs_completed) for _ in trainer._epoch_steps(epoch)
        )
        if not self._knows_steps:
            trainer._total_batches_completed = steps + trainer._batches_in_epoch_completed
        if getattr(trainer._validation_data_loader, "batches_per_epoch", None):
            for epoch in trainer.progress.validated_epochs:
                for _ in validation_steps(trainer, epoch):
                    pass

    def _restore_callback_effects(self, effects: JsonDict) -> None:
        trainer = self._trainer
        trainer._should_validate_this_epoch = effects["should_validate"]
        if effects["model_epoch"] is not None:
            trainer.model.epoch = effects["model_epoch"]
        owners = _setting_owners(trainer.data_loader)
        for key, value in effects["loader"].items():
            owner, _, name = key.partition(".")
            setattr(owners[owner], name, value)
