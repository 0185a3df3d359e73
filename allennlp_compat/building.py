"""The time during which AllenNLP builds objects, which alone get the libraries' old defaults.

The libraries are wrapped only for that time. Other threads pass through the wraps unchanged.
"""

import os
import threading
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Callable, ContextManager, Iterator

from allennlp_compat.patch import Original, holding, wrapped

# For a script or a test suite that is all old code, and calls its constructors itself.
_IS_ALWAYS = os.environ.get("ALLENNLP_COMPAT") == "all"
_is_building: ContextVar[bool] = ContextVar("is_building", default=_IS_ALWAYS)
_Change = Callable[[], ContextManager[object]]


class _Changes:
    """They are in place while any thread builds."""

    def __init__(self) -> None:
        self._changes: list[_Change] = []
        self._lock, self._stack, self._builders = threading.RLock(), ExitStack(), int(_IS_ALWAYS)

    def add(self, change: _Change) -> None:
        with self._lock:
            self._changes.append(change)
            if self._builders:
                self._stack.enter_context(change())

    def __enter__(self) -> None:
        with self._lock:
            self._builders += 1
            if self._builders == 1:
                for change in self._changes:
                    self._stack.enter_context(change())

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._builders -= 1
            if not self._builders:
                self._stack.close()


_CHANGES = _Changes()


def while_building(change: _Change) -> None:
    """List a change, as a function that gives the context in which it holds."""
    _CHANGES.add(change)


def wrap_while_building(owner: type, name: str, wrapper: Original) -> None:
    while_building(lambda: wrapped(owner, name, wrapper))


def is_building() -> bool:
    return _is_building.get()


@contextmanager
def old_defaults() -> Iterator[None]:
    """Models and tokenizers that are made in here behave as those of transformers 4.20 did."""
    with _CHANGES, holding(_is_building, True):
        yield


def todays_defaults() -> ContextManager[None]:
    """For code that is written for today's libraries, though AllenNLP builds it."""
    return holding(_is_building, False)
