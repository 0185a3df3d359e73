"""Saves and restores a model's running metrics, which AllenNLP keeps outside its state dict."""

from typing import Any, Iterator

import numpy as np
import torch
from allennlp.training.metrics import Metric

_NOT_PLAIN = object()


def _metrics_in(value: Any, path: str) -> Iterator[tuple[str, Metric]]:
    if isinstance(value, Metric):
        yield path, value
        value = vars(value)  # it may wrap another
    if isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, (Metric, dict, list, tuple)):
                yield from _metrics_in(item, f"{path}.{key}")


def _metrics(model: torch.nn.Module) -> dict[str, Metric]:
    return {
        path: metric
        for name, module in model.named_modules()
        for path, metric in _metrics_in(vars(module), name)
    }


def _plain(value: Any) -> Any:
    """A copy made of the types that `torch.load` takes without running code, if there is one."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().clone()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return value.copy() if value.dtype != object else _NOT_PLAIN
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, dict):
        pairs = _plain(list(value.items()))
        return _NOT_PLAIN if pairs is _NOT_PLAIN else dict(pairs)
    if type(value) in (list, tuple, set):
        items = [_plain(item) for item in value]
        return _NOT_PLAIN if any(item is _NOT_PLAIN for item in items) else type(value)(items)
    return _NOT_PLAIN


def save_metrics(model: torch.nn.Module) -> dict[str, dict[str, Any]]:
    saved = {}
    for path, metric in _metrics(model).items():
        fields = {name: _plain(value) for name, value in vars(metric).items()}
        saved[path] = {name: value for name, value in fields.items() if value is not _NOT_PLAIN}
    return saved


def _restored(current: Any, saved: Any, device: torch.device) -> Any:
    if isinstance(saved, torch.Tensor):
        return saved.to(current.device if isinstance(current, torch.Tensor) else device)
    if isinstance(saved, dict) and isinstance(current, dict):
        # Filled in place, so that a defaultdict or a Counter stays one.
        for key, item in saved.items():
            fresh = current[key] if hasattr(current, "__missing__") else current.get(key)
            current[key] = _restored(fresh, item, device)
        return current
    return saved


def restore_metrics(
    model: torch.nn.Module, saved: dict[str, dict[str, Any]], device: torch.device
) -> None:
    for path, metric in _metrics(model).items():
        _restored(vars(metric), saved.get(path, {}), device)
