"""Writes an export's folder, so that it is whole at every moment."""

import json
import warnings
from pathlib import Path
from typing import Collection

import torch
from allennlp.common.checks import ConfigurationError

from allennlp_finetune.atomic import means_no_room, publish, remove, staged
from allennlp_finetune.exporting import weight_shards
from allennlp_finetune.exporting.companions import Training, write_companions
from allennlp_finetune.exporting.exportable import Exportable
from allennlp_finetune.exporting.verifying import SavedModelError, compare_reloaded

FORMAT = 1
MANIFEST = "allennlp_finetune.json"
SHARD_BYTES = 5 * 10**9
_UNKNOWN = Training()


def _exported_files(directory: Path) -> list[str]:
    """What an earlier export wrote there. Any other folder that holds files is refused."""
    if (directory / MANIFEST).is_file():
        return json.loads((directory / MANIFEST).read_text(encoding="utf-8"))["files"]
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ConfigurationError(
            f"The export's directory {str(directory)!r} holds files that are no earlier export, "
            "and they would be overwritten. Choose a new or empty directory."
        )
    return []


def check_destination(directory: Path) -> None:
    _exported_files(directory)


def check_holds_no_export(directory: Path) -> None:
    if (directory / MANIFEST).is_file():
        raise ConfigurationError(
            f"The export's directory {str(directory)!r} holds the export of another run. Choose "
            "a new directory, or replace that export with --force."
        )


def check_spares_base(exportable: Exportable, directory: Path) -> None:
    """Adapters and checkpoints that leave frozen weights out are of no use without their base."""
    base = exportable.provenance and Path(exportable.provenance.base)
    is_needed = not all(weight.requires_grad for weight in exportable.transformer.parameters())
    if base and is_needed and base.exists() and base.resolve() == directory.resolve():
        raise ConfigurationError(
            f"The export's directory {str(directory)!r} is the model's own base, whose frozen "
            "weights the run still needs. Choose a new or empty directory."
        )


def _save(exportable: Exportable, folder: Path, adapter: bool) -> torch.nn.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # peft's are about ties, which the check settles
            if adapter:
                assert exportable.adapted is not None and exportable.provenance is not None
                tables = exportable.provenance.has_own_embeddings
                exportable.adapted.save_pretrained(str(folder), save_embedding_layers=tables)
                return exportable.adapted
            whole = exportable.whole_model()
            whole.save_pretrained(str(folder), max_shard_size=SHARD_BYTES)
            return whole
    except Exception as error:
        if isinstance(error, (OSError, ConfigurationError)) or means_no_room(error):
            raise
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise SavedModelError(f"it cannot be written ({cause})") from error


def write(
    exportable: Exportable,
    folder: Path,
    adapter: bool,
    training: Training,
    verify: bool,
    taken: Collection[str] = (),
) -> float:
    """A new folder, with no shard of a name that is `taken`.

    With `verify`, returns how far the reloaded outputs differ.
    """
    with exportable.standing_alone():
        with torch.random.fork_rng([]):
            saved = _save(exportable, folder, adapter)
        weight_shards.rename_apart_from(taken, folder)
        write_companions(exportable, training, adapter, folder)
        files = sorted(path.name for path in folder.iterdir())
        manifest = json.dumps({"format": FORMAT, "files": files})
        (folder / MANIFEST).write_text(manifest, encoding="utf-8")
        return compare_reloaded(exportable, saved, folder) if verify else 0.0


def withdraw(directory: Path) -> None:
    """Remove an export's own files, and leave any that a user has put beside them."""
    for name in [*_exported_files(directory), *weight_shards.lying_in(directory), MANIFEST]:
        remove(directory / Path(name).name)


def export(
    exportable: Exportable,
    directory: Path,
    adapter: bool,
    verify: bool = False,
    training: Training = _UNKNOWN,
) -> float:
    """Write or refresh the folder. With `verify`, returns how far the reloaded outputs differ."""
    training, directory = training._replace(path=str(directory)), directory.resolve()
    old_files = _exported_files(directory)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with staged(directory) as partial:
        difference = write(
            exportable, partial, adapter, training, verify, weight_shards.named_by_index(directory)
        )
        files = [path.name for path in partial.iterdir()]
        if not old_files:
            publish(partial, directory)
            return difference
        # Within a run only the weights and the card change, so the folder is always whole: one
        # file is replaced at once, and new shards count only once their index is there.
        last = (weight_shards.INDEX, MANIFEST)
        for path in sorted(
            partial.iterdir(), key=lambda path: [path.name == n for n in last[::-1]]
        ):
            if path.is_dir():
                remove(directory / path.name)
            publish(path, directory / path.name)
    for name in {*old_files, *weight_shards.lying_in(directory)}.difference(files):
        remove(directory / Path(name).name)
    return difference
