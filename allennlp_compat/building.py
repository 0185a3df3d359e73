"""The time during which AllenNLP builds objects, which alone get the libraries' old defaults.

The libraries are wrapped only for that time. Other threads pass through the wraps unchanged.
"""

import os
import threading
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Callable, ContextManager, Iterator

# For a script or a test suite that is all old code, and calls its constructors itself.
_IS_ALWAYS = os.environ.get("ALLENNLP_COMPAT") == "all"
_is_building: ContextVar[bool] = ContextVar("is_building", default=_IS_ALWAYS)
_Change = Callable[[], ContextManager[object]]


class _Changes:
    """They are in place while any thread builds."""

    def __init__(self) -> None:
        self.by_name: dict[str, _Change] = {}
        self._lock, self._stack, self._builders = threading.RLock(), ExitStack(), 0
        self._in_place: set[str] = set()

    def __enter__(self) -> None:
        with self._lock:
            self._builders += 1
            for name in self.by_name.keys() - self._in_place:
                self._in_place.add(name)
                self._stack.enter_context(self.by_name[name]())

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._builders -= 1
            if not self._builders:
                self._stack.close()
                self._in_place.clear()


_CHANGES = _Changes()


def while_building(change: _Change) -> None:
    """List a change, as a function that gives the context in which it holds."""
    _CHANGES.by_name[change.__qualname__] = change
    if _IS_ALWAYS:
        _CHANGES.__enter__()  # and never left


def is_building() -> bool:
    return _is_building.get()


@contextmanager
def flagged(flag: ContextVar[bool], value: bool) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


@contextmanager
def old_defaults() -> Iterator[None]:
    """Models and tokenizers that are made in here behave as those of transformers 4.20 did."""
    with _CHANGES, flagged(_is_building, True):
        yield


def todays_defaults() -> ContextManager[None]:
    """For code that is written for today's libraries, though AllenNLP builds it."""
    return flagged(_is_building, False)
