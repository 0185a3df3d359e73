"""Tries a project's imports and builds its config, to list what stands in the way."""

import importlib
import logging
import os
import pkgutil
import re
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Callable, Optional, Sequence, TypeVar

import torch
from allennlp.commands.train import TrainModel
from allennlp.common import Params, Tqdm, plugins
from allennlp.data import DataLoader, DatasetReader, Vocabulary
from allennlp.models import Model
from allennlp.training import Checkpointer, GradientDescentTrainer
from allennlp.training.callbacks import ConfidenceChecksCallback

from allennlp_compat import old_keys
from allennlp_compat.patch import replaced

_Built = TypeVar("_Built")
_LIBRARIES = (
    "allennlp",
    "allennlp_compat",
    "allennlp_finetune",
    "cached_path",
    "torch",
    "tqdm",
    "transformers",
)
#: A pattern in an error, and the fix, for errors that do not give their own.
_FIXES = {
    r"No module named 'allennlp_models": "pip install --no-deps allennlp-models==2.10.1",
    r"No module named '(allennlp|torch|transformers|numpy)\.": (
        r"\1 has no such module now. Look for it in its release notes."
    ),
    r"No module named '(\w+)": (
        r"pip install the package that has \1 (with --no-deps if it requires allennlp), "
        "or put it on PYTHONPATH."
    ),
    r"cannot import name '(\w+)' from '(\w+)": (
        r"\2 has no \1 now. Remove the import, or look for it in the release notes."
    ),
    r"undefined external variable: (\w+)": r"Set the environment variable \1.",
    r"^SystemExit": "Put the script's work under `if __name__ == '__main__'`, or move it out.",
    r"not in acceptable choices": "Correct the type, or name its package with --include-package.",
    r"Extra parameters passed": "Correct or remove those keys.",
    r'key "(\w+)" is required': r"Add '\1'.",
    r"only supports boolean masks|condition to be a boolean": "Make the mask with .bool().",
    r"Can't find model '(\w+)'": r"python -m spacy download \1",
    r"file .* not found|No such file": "Correct the path. A relative one starts in this folder.",
}


def _describe(error: BaseException) -> str:
    while error.__cause__ is not None and "Failed to construct argument" in str(error):
        error = error.__cause__
    lines = [f"{type(error).__name__}: {str(error).strip()}"]
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        package, file = (
            frame.f_globals.get("__name__", "").partition(".")[0],
            frame.f_code.co_filename,
        )
        is_standard = (
            file.startswith(("<", os.path.dirname(os.__file__))) and "-packages" not in file
        )
        if package not in (*_LIBRARIES, "__main__") and not is_standard:
            lines.append(f"At {file}:{number}")
            break
    matches = ((re.search(pattern, lines[0]), fix) for pattern, fix in _FIXES.items())
    lines += [f"Fix: {match.expand(fix)}" for match, fix in matches if match][:1]
    return "\n".join(lines)


def _run_a_batch(trainer: GradientDescentTrainer) -> None:
    """Under the confidence check, which would stop the run after its first batch."""
    checks = [one for one in trainer._callbacks if isinstance(one, ConfidenceChecksCallback)]
    for check in checks:
        check.on_start(trainer)
    batch = next(iter(trainer.data_loader))
    trainer.batch_outputs(batch, for_training=True)["loss"].backward()
    for check in checks:
        check.on_batch(trainer, [batch], [], {}, epoch=0, batch_number=1, is_training=True)


class Trial:
    def __init__(self) -> None:
        #: Each obstacle, and the step that first met it.
        self.obstacles: dict[str, str] = {}
        self.notes: list[str] = []

    def _attempt(self, step: str, work: Callable[[], _Built]) -> Optional[_Built]:
        refusals: list[str] = []
        try:
            with old_keys.collecting_refusals(refusals):
                return work()
        except (Exception, SystemExit) as error:
            refusals.append(_describe(error))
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

    def _build_whole(self, config: Params, folder: str) -> bool:
        def build() -> bool:
            run = TrainModel.from_params(config.duplicate(), serialization_dir=folder, local_rank=0)
            if isinstance(run.trainer, GradientDescentTrainer):
                _run_a_batch(run.trainer)
            return True

        for key in (
            "random_seed",
            "numpy_seed",
            "pytorch_seed",
            "evaluation",
            "include_in_archive",
        ):
            config.params.pop(key, None)  # `allennlp train` takes these itself
        return bool(self._attempt("building the run", build))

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
            if not self._build_whole(config, folder):
                self._build_parts(config, folder)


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
        print(f"Note: {note}")
    for number, (obstacle, step) in enumerate(trial.obstacles.items(), 1):
        print(f"\n{number}. {step}\n   " + obstacle.replace("\n", "\n   "))
    if trial.obstacles:
        print(
            f"\nObstacles: {len(trial.obstacles)}. Others may lie behind them, so run this again."
        )
    else:
        print("Nothing stands in the way: the config builds, and a batch runs forward and back.")
    return 1 if trial.obstacles else 0
