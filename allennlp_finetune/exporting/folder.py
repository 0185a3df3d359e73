"""Writes an export's folder, so that it is whole at every moment."""

import json
from pathlib import Path

from allennlp.common.checks import ConfigurationError

from allennlp_finetune.atomic import publish, remove, staged
from allennlp_finetune.exporting.exportable import Exportable
from allennlp_finetune.exporting.verifying import compare_reloaded

FORMAT = 1
MANIFEST = "allennlp_finetune.json"
# One weights file, so that replacing it is one atomic step.
_NO_SHARDS = "100000GB"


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


def export(exportable: Exportable, directory: Path, adapter: bool, verify: bool = False) -> float:
    """Write or refresh the folder. With `verify`, returns how far the reloaded outputs differ."""
    directory = directory.resolve()
    old_files = _exported_files(directory)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with staged(directory) as partial:
        saved = exportable.adapted if adapter else exportable.whole_model()
        assert saved is not None, "find_exportable refuses an adapter's export without LoRA"
        saved.save_pretrained(str(partial), **({} if adapter else {"max_shard_size": _NO_SHARDS}))
        exportable.tokenizer.save_pretrained(str(partial))
        files = sorted(path.name for path in partial.iterdir())
        manifest = json.dumps({"format": FORMAT, "files": files})
        (partial / MANIFEST).write_text(manifest, encoding="utf-8")
        difference = compare_reloaded(exportable, saved, partial) if verify else 0.0
        if not old_files:
            publish(partial, directory)
            return difference
        # Within a run only the weights differ, so the folder is whole between any two renames.
        for path in sorted(partial.iterdir(), key=lambda path: path.name == MANIFEST):
            if path.is_dir():
                remove(directory / path.name)
            publish(path, directory / path.name)
    for name in set(old_files).difference(files):
        remove(directory / Path(name).name)
    return difference
