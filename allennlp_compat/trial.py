"""Tries a project's imports, its config and a training step, to list what stands in the way."""

import importlib
import logging
import pkgutil
import sys
import tempfile
from pathlib import Path
from typing import Callable, Optional, Sequence, TypeVar

import torch
from allennlp.commands.train import TrainModel
from allennlp.common import Params, Tqdm, plugins
from allennlp.data import DataLoader, DatasetReader, Vocabulary
from allennlp.models import Model
from allennlp.training import Checkpointer, GradientDescentTrainer

from allennlp_compat import old_keys, trial_step
from allennlp_compat.block_calls import BlockCalls
from allennlp_compat.diagnosis import describe
from allennlp_compat.patch import replaced

_Built = TypeVar("_Built")


class Trial:
    def __init__(self) -> None:
        #: Each obstacle, and the step that first met it.
        self.obstacles: dict[str, str] = {}
        self.notes: list[str] = []
        self.has_stepped = False

    def _attempt(self, step: str, work: Callable[[], _Built]) -> Optional[_Built]:
        refusals: list[str] = []
        try:
            with old_keys.collecting_refusals(refusals):
                return work()
        except (Exception, SystemExit) as error:
            refusals.append(describe(error))
            return None
        finally:
            for refusal in refusals:
                self.obstacles.setdefault(refusal, step)

    def _import_whole(self, name: str) -> None:
        """As --include-package does, but on past a module that fails."""
        module = self._attempt(f"import {name}", lambda: importlib.import_module(name))
        for found in pkgutil.iter_modules(getattr(module, "__path__", [])):
            self._import_whole(f"{name}.{found.name}")

    def _without_devices(self, config: Params) -> None:
        distributed = config.params.pop("distributed", None) or {}
        self._attempt(
            "distributed",
            lambda: old_keys.update(distributed, old_keys.DISTRIBUTED_KEYS, "distributed."),
        )
        trainer = config.params.get("trainer")
        if isinstance(trainer, dict) and not torch.cuda.is_available():
            if trainer.pop("use_amp", False) | (trainer.pop("cuda_device", -1) not in (-1, None)):
                self.notes.append("There is no GPU here, so the config is built for the CPU.")

    def _build_whole(self, config: Params, folder: str) -> Optional[TrainModel]:
        def build() -> TrainModel:
            return TrainModel.from_params(
                config.duplicate(), serialization_dir=folder, local_rank=0
            )

        for key in (
            "random_seed",
            "numpy_seed",
            "pytorch_seed",
            "evaluation",
            "include_in_archive",
        ):
            config.params.pop(key, None)  # `allennlp train` takes these itself
        if isinstance(trainer := config.params.get("trainer"), dict):
            if trainer.get("validate_first") is True:
                trainer["validate_first"] = False  # the step comes first, and then one batch
        return self._attempt("building the run", build)

    def _take_a_step(self, trainer: object) -> None:
        if not isinstance(trainer, GradientDescentTrainer):
            self.notes.append("This trainer is no GradientDescentTrainer, so no step was tried.")
            return
        calls = BlockCalls()

        def work(step: Callable[[GradientDescentTrainer], None]) -> bool:
            with calls.watched():
                step(trainer)
            return True

        if self._attempt("a training step", lambda: work(trial_step.train)):
            self._attempt("a validation batch", lambda: work(trial_step.validate))
        trial_step.close_logs(trainer)
        self.has_stepped = True
        # Also after a crash, which may be no more than their result.
        for finding in calls.obstacles():
            self.obstacles.setdefault(str(finding), "calling into transformers")
        self.notes += map(str, calls.doubts())

    def _build_parts(self, config: Params, folder: str) -> None:
        """Each by itself, so that the first obstacle does not hide the others."""

        def build(key: str, base: type, **extras: object) -> object:
            def work() -> object:
                keys = config.duplicate().pop(key, Params({}))
                return base.from_params(keys, serialization_dir=folder, **extras)  # type: ignore[attr-defined]

            return self._attempt(key, work)

        reader, loader = build("dataset_reader", DatasetReader), None
        if "validation_dataset_reader" in config:
            build("validation_dataset_reader", DatasetReader)
        if reader is not None:
            loader = build(
                "data_loader",
                DataLoader,
                reader=reader,
                data_path=config.get("train_data_path", None),
            )
        if isinstance(loader, DataLoader):
            vocab = build("vocabulary", Vocabulary, instances=loader.iter_instances())
            if vocab is not None:
                build("model", Model, vocab=vocab)
        else:
            self.notes.append("The model needs the data, so it was not tried.")
        trainer = config.duplicate().params.get("trainer") or {}
        for keys, component, path in (
            (trainer, GradientDescentTrainer, "trainer."),
            (trainer.get("checkpointer") or {}, Checkpointer, "trainer.checkpointer."),
        ):
            old = old_keys.old_keys_of(component)
            self._attempt("trainer", lambda: old_keys.update(keys, old, path))  # noqa: B023

    def run(self, config_file: str, packages: Sequence[str], overrides: str) -> None:
        sys.path.insert(0, str(Path.cwd()))
        self._attempt("AllenNLP's plugins", plugins.import_plugins)
        for package in [*plugins.discover_plugins(), *packages]:
            self._import_whole(package)
        are_imported = not self.obstacles
        config = self._attempt(config_file, lambda: Params.from_file(config_file, overrides))
        if config is None:
            return
        if not isinstance(config.params, dict):
            self.obstacles["A config must be an object, with keys such as 'model'."] = config_file
            return
        if not are_imported:
            self.notes.append("A type may be unknown only because its module failed to import.")
        self._without_devices(config)
        with tempfile.TemporaryDirectory() as folder:
            if (run := self._build_whole(config, folder)) is None:
                self._build_parts(config, folder)
            else:
                self._take_a_step(run.trainer)


class _Notes(logging.Handler):
    def __init__(self, notes: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._notes = notes

    def emit(self, record: logging.LogRecord) -> None:
        self._notes.append(record.getMessage())


def report(config_file: str, packages: Sequence[str], overrides: str) -> int:
    trial, make_bar = Trial(), Tqdm.tqdm
    with replaced(logging.getLogger("allennlp_compat"), "handlers", [_Notes(trial.notes)]):
        with replaced(
            Tqdm,
            "tqdm",
            staticmethod(lambda *args, **keys: make_bar(*args, **{**keys, "disable": True})),
        ):
            trial.run(config_file, packages, overrides)
    for note in dict.fromkeys(trial.notes):
        print("Note: " + note.replace("\n", "\n   "))
    for number, (obstacle, step) in enumerate(trial.obstacles.items(), 1):
        print(f"\n{number}. {step}\n   " + obstacle.replace("\n", "\n   "))
    if trial.obstacles:
        print(
            f"\nObstacles: {len(trial.obstacles)}. Others may lie behind them, so run this again."
        )
    elif trial.has_stepped:
        print(
            "Nothing stands in the way of a training step and a validation batch. "
            "Code that they do not reach was not tried."
        )
    else:
        print("The config builds.")
    return 1 if trial.obstacles else 0
