"""Moves values between the host and a GPU, so that the host seldom waits for the device.

The host waits whenever it reads a value there, and cannot queue further work meanwhile.
"""

import weakref
from typing import Optional, Sequence, TypeVar, Union

import torch
from torch import Tensor

_Value = TypeVar("_Value")
Number = Union[float, Tensor]


def _version(tensor: Tensor) -> Optional[int]:
    return None if tensor.is_inference() else tensor._version


def to_device(value: _Value, device: torch.device) -> _Value:
    """As AllenNLP's `move_to_device`, but each tensor remembers its original for `on_host`."""
    moved: object = value
    if isinstance(value, Tensor) and value.device != device:
        copy = moved = value.to(device, non_blocking=device.type == "cuda")
        if value.device.type == "cpu":
            vars(copy)["on_host"] = value, _version(copy)
    elif isinstance(value, dict):
        value.update({key: to_device(item, device) for key, item in value.items()})
    elif isinstance(value, list):
        value[:] = [to_device(item, device) for item in value]
    elif isinstance(value, tuple):
        items = [to_device(item, device) for item in value]
        moved = type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return moved  # type: ignore[return-value]


def on_host(tensor: Tensor) -> Tensor:
    """Without a wait, if it came through `to_device` and has not been changed since."""
    original, version = vars(tensor).get("on_host", (None, -1))
    return original if version == _version(tensor) else tensor.cpu()


class Readout:
    """Numbers that may lie on a device. Reading one readout reads all, in a single wait."""

    _unread: "weakref.WeakSet[Readout]" = weakref.WeakSet()

    def __init__(self, numbers: Sequence[Number]) -> None:
        self._numbers = [one.detach() if isinstance(one, Tensor) else one for one in numbers]
        self._unread.add(self)

    def read(self) -> list[float]:
        if any(isinstance(one, Tensor) and one.is_cuda for one in self._numbers):
            places: dict[torch.device, list[tuple[list[Number], int, Tensor]]] = {}
            for readout in {self, *self._unread}:
                for index, one in enumerate(readout._numbers):
                    if isinstance(one, Tensor) and one.is_cuda:
                        places.setdefault(one.device, []).append((readout._numbers, index, one))
            for found in places.values():
                values = torch.stack([one.double().reshape(()) for _, _, one in found]).tolist()
                for (numbers, index, _), value in zip(found, values):
                    numbers[index] = value
        return [float(one) for one in self._numbers]
