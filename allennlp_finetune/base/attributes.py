"""Gives one module an attribute, such as another `forward`, for the length of a block."""

from contextlib import contextmanager
from typing import Iterator

from torch import nn


@contextmanager
def own_attribute(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """The module must not have its own already. Its class may."""
    vars(module)[name] = value
    try:
        yield
    finally:
        del vars(module)[name]
