"""The files of a large export. Its index says which of them are the model."""

import json
import re
from pathlib import Path
from typing import Collection

INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d+-of-\d+(-b)?\.safetensors")


def lying_in(folder: Path) -> list[str]:
    """With those of an export that was killed before it wrote its index."""
    return [path.name for path in folder.glob("model-*") if _SHARD.fullmatch(path.name)]


def named_by_index(folder: Path) -> set[str]:
    if not (folder / INDEX).is_file():
        return set()
    return set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())


def rename_apart_from(taken: Collection[str], folder: Path) -> None:
    """So that no shard of the export in use is overwritten. Two sets of names take turns."""
    names = named_by_index(folder)
    if names.isdisjoint(taken):
        return
    new = {name: name.replace(".safetensors", "-b.safetensors") for name in names}
    for name in names:
        (folder / name).rename(folder / new[name])
    index = json.loads((folder / INDEX).read_bytes())
    index["weight_map"] = {weight: new[name] for weight, name in index["weight_map"].items()}
    (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
