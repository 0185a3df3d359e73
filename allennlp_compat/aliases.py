"""Serves the table of old names. A name is looked up there only where its module lacks it."""

import dis
import functools
import importlib
import re
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Callable, Optional

from allennlp_compat.old_names import OLD_MODULES, OLD_NAMES, Gone

_Lookup = Callable[[str], object]
# Importing this one puts a new module in the place of `transformers`.
_REPLACES_TRANSFORMERS = "transformers.processing_utils"
_KNOWN = re.compile("|".join([*OLD_NAMES, *OLD_MODULES, _REPLACES_TRANSFORMERS]))


def knows(module_name: str) -> bool:
    return _KNOWN.fullmatch(module_name) is not None


def _is_importing(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["IMPORT_FROM"]


def _at(home: str, name: str) -> object:
    module_name, _, new_name = home.partition(":")
    return getattr(importlib.import_module(module_name), new_name or name)


def _old_value(module: ModuleType, own_lookup: Optional[_Lookup], name: str) -> object:
    rows = [
        (match, home)
        for pattern, homes in OLD_NAMES.items()
        if re.fullmatch(pattern, module.__name__)
        for names, home in homes.items()
        if (match := re.fullmatch(names, name))
    ]
    if rows and hasattr(type(module), "__getattr__"):  # a lazy module may still have it
        try:
            return type(module).__getattr__(module, name)
        except AttributeError:
            pass
    for match, home in rows:
        if isinstance(home, Gone):
            # `from x import y` would replace an AttributeError's message, and `hasattr` needs one.
            kind = ImportError if _is_importing(sys._getframe(1)) else AttributeError
            raise kind(f"{module.__name__}.{name} no longer exists. {home.advice}")
        try:
            return _at(match.expand(home), name)
        except (AttributeError, ModuleNotFoundError):
            continue  # this version of the library keeps it elsewhere
    if own_lookup is not None:
        return own_lookup(name)
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


def add_to(module_name: str) -> None:
    if module_name == _REPLACES_TRANSFORMERS:
        module_name = "transformers"
    module = sys.modules.get(module_name)
    if module is not None and knows(module_name):
        own_lookup = vars(module).get("__getattr__")
        if getattr(own_lookup, "func", None) is not _old_value:
            vars(module)["__getattr__"] = functools.partial(_old_value, module, own_lookup)


class _OldModuleLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        add_to(module.__name__)


def spec_of_old_module(name: str) -> Optional[ModuleSpec]:
    """For a module that is not installed."""
    for pattern, gone in OLD_MODULES.items():
        if re.fullmatch(pattern, name):
            if gone is not None:
                raise ModuleNotFoundError(f"{name} no longer exists. {gone.advice}", name=name)
            return ModuleSpec(name, _OldModuleLoader())
    return None
