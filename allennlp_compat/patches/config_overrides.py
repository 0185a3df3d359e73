"""Warns of an `--overrides` that earlier releases of AllenNLP would have merged."""

import json
import logging
from types import ModuleType
from typing import Iterator, Mapping

from allennlp_compat.patch import Original, around, patch

logger = logging.getLogger(__name__)


def _dropped(old: object, new: object, path: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key in new:
                yield from _dropped(old[key], new[key], f"{path}.{key}")
            else:
                yield f"{path}.{key}"


def _dotted(old: object, new: object, path: str) -> Iterator[tuple[str, object]]:
    """As far down as the config has objects, since a dotted key cannot make one."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in new:
            yield from _dotted(old.get(key), new[key], f"{path}.{key}")
    else:
        yield path, new


def _at(config: object, path: str) -> object:
    for key in path.split("."):
        items = dict(enumerate(config)) if isinstance(config, list) else config
        config = (
            {str(name): one for name, one in items.items()}.get(key)
            if isinstance(items, dict)
            else None
        )
    return config


@patch(
    "allennlp.common.params",
    reason="a nested --overrides was merged up to AllenNLP 2.7, and now silently drops other keys",
)
def nested_overrides(module: ModuleType) -> None:
    @around(module, "with_overrides")
    def with_overrides(
        original_function: Original,
        /,
        original: object,
        overrides_dict: Mapping[str, object],
        prefix: str = "",
    ) -> object:
        for path, new in () if prefix else overrides_dict.items():
            old = _at(original, path)
            if dropped := list(_dropped(old, new, path)):
                dotted = json.dumps(dict(_dotted(old, new, path)), default=str)
                logger.warning(
                    f"The override of '{path}' replaces that whole object, and so drops "
                    f"{', '.join(dropped)}. To keep them, write --overrides '{dotted}'."
                )
        return original_function(original, overrides_dict, prefix)
