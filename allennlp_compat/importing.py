"""Applies the listed patches, and adds the old names, as modules are imported."""

import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Optional, Sequence

from allennlp_compat import aliases, patches  # noqa: F401  (fills PATCHES)
from allennlp_compat.patch import PATCHES, Patch

APPLIED: set[str] = set()


class _PatchingLoader:
    def __init__(self, loader: Loader, due: list[Patch]) -> None:
        self._loader = loader
        self._due = due

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._apply(module, before_import=True)
        self._loader.exec_module(module)
        self._apply(module, before_import=False)
        aliases.add_to(module.__name__)

    def _apply(self, module: ModuleType, before_import: bool) -> None:
        for patch in self._due:
            if patch.before_import == before_import and (patch.name in APPLIED or patch.needed()):
                patch.change(module)
                APPLIED.add(patch.name)


def find_patched_spec(
    name: str, path: Optional[Sequence[str]], skip: object
) -> Optional[ModuleSpec]:
    """The spec that the other finders give, with a loader that patches; None if nothing is due."""
    due = [patch for patch in PATCHES if name in patch.modules]
    if not due and not aliases.knows(name):
        return None
    for finder in sys.meta_path:
        if finder is skip or not hasattr(finder, "find_spec"):
            continue
        spec = finder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader, due)  # type: ignore[assignment]
            return spec
    return aliases.spec_of_old_module(name)
