"""How `--overrides` was merged into a config, up to AllenNLP 2.7."""

from copy import deepcopy
from typing import Mapping

from allennlp.common.checks import ConfigurationError


def unflatten(flat_dict: Mapping[str, object]) -> dict[str, object]:
    """`{"a.b": 0}` becomes `{"a": {"b": 0}}`."""
    nested: dict[str, object] = {}
    for path, value in flat_dict.items():
        *parents, last = path.split(".")
        place: object = nested
        for key in parents:
            place = place.setdefault(key, {}) if isinstance(place, dict) else None
        if not isinstance(place, dict) or last in place:
            raise ConfigurationError(f"The key {path!r} clashes with another.")
        place[last] = value
    return nested


def with_fallback(preferred: object, fallback: object) -> object:
    """A deep merge. Against a list, the keys of `preferred` are indices."""
    if not isinstance(preferred, dict) or not isinstance(fallback, (dict, list)):
        return deepcopy(preferred)
    merged = deepcopy(fallback)
    for key, value in preferred.items():
        if isinstance(merged, dict):
            merged[key] = with_fallback(value, merged.get(key))
            continue
        try:
            merged[int(key)] = with_fallback(value, merged[int(key)])
        except (ValueError, IndexError):
            raise ConfigurationError(f"{key!r} is no index of the list {fallback}.") from None
    return merged
