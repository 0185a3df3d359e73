"""Faults of the host itself that lose data, hide errors, or block a plugin's commands."""

import argparse
import glob
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Collection, Iterator

from allennlp_compat.patch import around, patch, replaced

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def _checked_members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Each is checked just before it is unpacked, so that the archive is decompressed once."""

    def is_inside(path: str) -> bool:
        return not os.path.isabs(path) and ".." not in path.replace("\\", "/").split("/")

    for member in archive:
        is_link = member.issym() or member.islnk()
        if not is_inside(member.name) or (is_link and not is_inside(member.linkname)):
            problem = "points outside the archive's folder"
        elif member.isdev():
            problem = "is a device or a pipe"
        else:
            yield member
            continue
        raise ValueError(
            f"Refusing to unpack {archive.name!s}: its member {member.name!r} {problem}."
        )


@patch(
    "allennlp.models.archival",
    reason="an archive member such as ../x would be written outside the archive's folder",
)
def confined_archive_members(module: ModuleType) -> None:
    @around(module, "extracted_archive")
    @contextmanager
    def extracted_archive(
        original: object, resolved_archive_file: str, cleanup: bool = True
    ) -> Iterator[str]:
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
            with tarfile.open(resolved_archive_file, "r:gz") as archive:
                archive.extractall(folder, _checked_members(archive))
            if not cleanup:
                stack.pop_all()
            yield folder


def _glob_below(folder: object) -> SimpleNamespace:
    """`glob`, for patterns that start with a folder whose own name is no pattern."""

    def find(pattern: str) -> list[str]:
        return glob.glob(pattern.replace(str(folder), glob.escape(str(folder)), 1))

    return SimpleNamespace(glob=find, iglob=find)


@patch(
    "allennlp.models.archival",
    "allennlp.training.checkpointer",
    reason="in a folder such as run[1], no checkpoint and no file to archive is found",
)
def literal_run_folders(module: ModuleType) -> None:
    if hasattr(module, "archive_model"):

        @around(module, "archive_model")
        def archive_model(original: Any, serialization_dir: Any, *args: Any, **kwargs: Any) -> Any:
            with replaced(module, "glob", _glob_below(serialization_dir)):
                return original(serialization_dir, *args, **kwargs)

        return
    for name in ("_find_all_checkpoints", "_remove_checkpoint"):

        @around(module.Checkpointer, name)
        def search(original: Any, checkpointer: Any, *args: Any, **kwargs: Any) -> Any:
            with replaced(module, "glob", _glob_below(checkpointer._serialization_dir)):
                return original(checkpointer, *args, **kwargs)


@patch(
    "allennlp.data.data_loaders.multiprocess_data_loader",
    reason="Python no longer lets a lock made for fork be passed to a spawned worker",
)
def loader_lock_context(module: ModuleType) -> None:
    for name in ("_start_instance_workers", "_start_batch_workers"):

        @around(module.MultiProcessDataLoader, name)
        def start_workers(original: Any, loader: Any, queue: Any, ctx: Any) -> Any:
            with replaced(module, "mp", ctx):
                return original(loader, queue, ctx)


def _declared(group: str, names: Collection[str]) -> "list[EntryPoint]":
    from importlib import metadata  # only here, since every process imports this module

    declared = (entry for package in metadata.distributions() for entry in package.entry_points)
    return [entry for entry in declared if entry.group == group and entry.name in names]


def _owners_of_types(config: str) -> "list[EntryPoint]":
    """Of the types in a config's JSON that are not registered."""
    from allennlp.common import Registrable

    known = {name for names in Registrable._registry.values() for name in names}
    wanted = set(re.findall(r'"type": "(\w+)"', config)) - known
    return _declared("allennlp.components", wanted) if wanted else []


def _require_owners(config_file: str, overrides: str) -> None:
    """AllenNLP would make the run's folder, and then list all the types that it knows."""
    from allennlp.common import Params

    try:
        text = json.dumps(Params.from_file(config_file, overrides).params)
    except Exception:
        return  # the command itself says what is wrong with the file
    for entry in _owners_of_types(text):
        sys.exit(f"The config has the type '{entry.name}'. Add: --include-package {entry.module}")


def _import_owners_of_archive(archive: str) -> None:
    """Only an installed package that has declared one of the archive's types is imported."""
    import tarfile

    try:
        if os.path.isdir(archive):
            with open(os.path.join(archive, "config.json"), "rb") as file:
                config = json.load(file)
        else:
            with tarfile.open(archive, "r:gz") as files:
                member = next(one for one in files if one.name == "config.json")
                config = json.load(files.extractfile(member))  # type: ignore[arg-type]
    except Exception:
        return  # the command itself says what is wrong with the file
    for entry in _owners_of_types(json.dumps(config)):
        entry.load()


def _import_owner(command: str, commands: ModuleType) -> None:
    """An installed package may declare the command, for when no plugin of the user's has it."""
    owners = _declared("allennlp.subcommands", [command])
    if owners:
        commands.import_plugins()
        if command not in commands.Subcommand.list_available():
            owners[0].load()


@patch(
    "allennlp.commands",
    reason="neither --include-package nor an installed package can add a subcommand",
)
def included_subcommands(module: ModuleType) -> None:
    @around(module, "parse_args")
    def parse_args(original: Any, *args: Any, **kwargs: Any) -> Any:
        if sys.argv[1:2] and sys.argv[1] not in module.Subcommand.list_available():
            early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            early.add_argument("--include-package", action="append", default=[])
            for package in early.parse_known_args()[0].include_package:
                module.import_module_and_submodules(package)
            _import_owner(sys.argv[1], module)
        flags = {
            f"{sys.argv[1]}.{one[2:].partition('=')[0]}" for one in sys.argv[2:] if one[:2] == "--"
        }
        for entry in _declared("allennlp.flags", flags) if flags else ():
            entry.load()
        parser, parsed = original(*args, **kwargs)
        if sys.argv[1:2] in (["predict"], ["evaluate"]) and not parsed.include_package:
            _import_owners_of_archive(parsed.archive_file)
        if sys.argv[1:2] == ["train"] and not parsed.include_package:
            _require_owners(parsed.param_path, parsed.overrides)
        return parser, parsed
