"""The decorator of the package `overrides`, without its checks."""

from typing import Callable, Optional


def overrides(
    method: Optional[Callable[..., object]] = None, *unused: bool, **also: bool
) -> object:
    if method is None:
        return overrides  # it was called with options
    if hasattr(method, "__dict__"):
        vars(method)["__override__"] = True  # the package's EnforceOverrides looks for this
    return method
