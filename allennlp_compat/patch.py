"""What a patch is, and the small tools that patches are made with."""

import functools
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Callable, Iterator, Mapping, TypeVar, Union

Change = Callable[[ModuleType], None]
#: A library's function, with arguments that a wrapper mostly passes on unread.
Original = Callable[..., Any]
_Value = TypeVar("_Value")
_Wrapper = TypeVar("_Wrapper", bound=Callable[..., Any])


@dataclass(frozen=True)
class Patch:
    """A change made when one of AllenNLP's `modules` is imported, if its feature test says so."""

    name: str
    reason: str
    modules: tuple[str, ...]
    change: Change
    needed: Callable[[], bool]
    before_import: bool


PATCHES: list[Patch] = []


def patch(
    *modules: str, reason: str, needed: Callable[[], bool] = lambda: True, before: bool = False
) -> Callable[[Change], Change]:
    """List a function as a patch. It receives the module, still empty if `before` is set."""

    def add(change: Change) -> Change:
        PATCHES.append(Patch(change.__name__, reason, modules, change, needed, before))
        return change

    return add


def around(owner: Any, name: str) -> Callable[[_Wrapper], _Wrapper]:
    """Replace a function or method with `wrapper(original, *args, **kwargs)`, once.

    The signature is kept, because AllenNLP reads its config schema from signatures.
    """

    def replace(wrapper: _Wrapper) -> _Wrapper:
        current = vars(owner).get(name) or getattr(owner, name)
        kind = type(current) if isinstance(current, (classmethod, staticmethod)) else None
        original = current if kind is None else current.__func__
        marks = getattr(original, "_compat_wrappers", ())
        if wrapper.__qualname__ in marks:
            return wrapper

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        vars(replacement)["_compat_wrappers"] = (*marks, wrapper.__qualname__)
        setattr(owner, name, replacement if kind is None else kind(replacement))
        return wrapper

    return replace


@contextmanager
def wrapped(
    owner: Union[type, ModuleType], name: str, wrapper: Callable[..., object]
) -> Iterator[None]:
    """`around` for a while, on a class or a module that itself defines the function."""
    original = vars(owner)[name]
    around(owner, name)(wrapper)
    ours = vars(owner)[name]
    try:
        yield
    finally:
        if vars(owner)[name] is ours:  # else another library has wrapped it since
            setattr(owner, name, original)


def add_missing(owner: type, members: Mapping[str, object]) -> None:
    for name, member in members.items():
        if not hasattr(owner, name):
            setattr(owner, name, member)
            if isinstance(member, functools.cached_property):
                member.__set_name__(owner, name)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def holding(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
