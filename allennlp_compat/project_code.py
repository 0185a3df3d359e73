"""Tells a project's own code from that of the libraries, and finds its lines."""

import inspect
import os
import re
from types import FrameType
from typing import Optional

_LIBRARIES = (
    "__main__",
    "accelerate",
    "allennlp",
    "allennlp_compat",
    "allennlp_finetune",
    "cached_path",
    "numpy",
    "peft",
    "torch",
    "tqdm",
    "transformers",
)


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def is_standard(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(("<", os.path.dirname(os.__file__))) and "-packages" not in file


def is_projects(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] not in _LIBRARIES and not is_standard(frame)


def place_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def place_in_class(kind: type, pattern: str) -> Optional[str]:
    """The first line that matches, in a project's class or its own bases; else the class's line."""
    first = None
    for one in kind.__mro__:
        if one.__module__.partition(".")[0] in _LIBRARIES:
            continue
        try:
            file, (lines, start) = inspect.getsourcefile(one), inspect.getsourcelines(one)
        except (OSError, TypeError):  # it is built in, or has no source
            continue
        first = first or f"{file}:{start}"
        for number, line in enumerate(lines, start):
            if re.search(pattern, line):
                return f"{file}:{number}"
    return first
