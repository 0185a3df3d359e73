"""Applies the listed patches as the host's modules are imported."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Optional, Sequence

from allennlp_compat import patches  # noqa: F401  (fills PATCHES)
from allennlp_compat.patch import PATCHES, Patch

APPLIED: set[str] = set()


class _PatchingLoader:
    def __init__(self, loader: Any, due: list[Patch]) -> None:
        self._loader = loader
        self._due = due

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._apply(module, before_import=True)
        self._loader.exec_module(module)
        self._apply(module, before_import=False)

    def _apply(self, module: ModuleType, before_import: bool) -> None:
        for patch in self._due:
            if patch.before_import == before_import and (patch.name in APPLIED or patch.needed()):
                patch.change(module)
                APPLIED.add(patch.name)


def find_patched_spec(
    name: str, path: Optional[Sequence[str]], skip: object
) -> Optional[ModuleSpec]:
    """The spec that the other finders give, with a loader that patches; None if no patch is due."""
    due = [patch for patch in PATCHES if name in patch.modules]
    if not due:
        return None
    for finder in sys.meta_path:
        if finder is skip or not hasattr(finder, "find_spec"):
            continue
        spec = finder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader, due)  # type: ignore[assignment]
            return spec
    return None
