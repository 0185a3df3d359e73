"""Imports that were written for earlier releases."""

import importlib
import sys
from types import ModuleType

from allennlp_compat import aliases
from allennlp_compat.patch import Original, around, patch


@patch("allennlp", reason="names have moved in AllenNLP, transformers, torch and NumPy")
def moved_names(module: ModuleType) -> None:
    for name in list(sys.modules):  # the others get theirs when they are imported
        aliases.add_to(name)


@patch(
    "allennlp",
    reason="AllenNLP no longer brings `overrides`, whose newer releases reject old signatures",
)
def unchecked_overrides(module: ModuleType) -> None:
    from allennlp_compat.restored.overrides import overrides

    package = importlib.import_module("overrides")
    vars(package)["overrides"] = overrides
    if hasattr(sys.modules.get("overrides.overrides"), "_overrides"):
        # A project may have imported the decorator already. `override` is newer than AllenNLP.
        @around(sys.modules["overrides.overrides"], "_overrides")
        def check(original: Original, method: Original, *args: bool, **keys: bool) -> object:
            is_old = sys._getframe(2).f_code.co_name == "overrides"
            return overrides(method) if is_old else original(method, *args, **keys)
