"""Runs the unmodified AllenNLP 2.10.1 on today's libraries.

A `.pth` file imports this module in every Python process of the environment, so it imports
nothing itself, and changes no library until AllenNLP is imported.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Optional, Sequence

# A project may import `overrides`, which came with AllenNLP, before it imports AllenNLP.
_ALWAYS = ("allennlp", "allennlp_models", "overrides")
_BESIDE_ALLENNLP = ("numpy", "torch", "transformers")


class _HostFinder:
    def find_spec(
        self, name: str, path: "Optional[Sequence[str]]" = None, target: object = None
    ) -> "Optional[ModuleSpec]":
        package = name.partition(".")[0]
        if package not in _ALWAYS and not (
            package in _BESIDE_ALLENNLP and "allennlp" in sys.modules
        ):
            return None
        from allennlp_compat.importing import find_patched_spec

        return find_patched_spec(name, path, skip=self)


def is_installed() -> bool:
    return any(isinstance(finder, _HostFinder) for finder in sys.meta_path)


def install() -> None:
    """Patch AllenNLP when it is imported. Call this first where `.pth` files are not read."""
    if not is_installed():
        sys.meta_path.insert(0, _HostFinder())
