"""Copies of a model that can be run or changed, while the model itself stays as it is."""

import copy
from typing import Callable, Iterator, Mapping, TypeVar

import torch
from torch import Tensor

_Module = TypeVar("_Module", bound=torch.nn.Module)


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def _copy(module: _Module, values: Callable[[Tensor], Tensor]) -> _Module:
    memo: dict[int, object] = {
        id(weight): torch.nn.Parameter(values(weight.detach()), weight.is_floating_point())
        for weight in module.parameters()
    }
    for part in module.modules():
        # A callback's hooks watch the model, and must not hear from its copy.
        memo[id(part._forward_hooks)] = type(part._forward_hooks)()
        # A recurrent layer may keep its last state, and torch copies no result of a pass.
        for value in tensors_in(vars(part)):
            if not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(module, memo).eval()


def twin(module: _Module) -> _Module:
    """In evaluation mode, on the same weights' memory. Some models change on a short input."""
    result = _copy(module, lambda values: values)
    for part in result.modules():
        keep_weights_unscaled(getattr(part, "config", None))
        # Some hybrids fail on their own default cache, which a single pass has no use for.
        if getattr(getattr(part, "config", None), "use_cache", False):
            part.config.use_cache = False
    return result


def copy_on_cpu(module: _Module) -> _Module:
    """With weights of its own, none of which is ever on the model's device."""
    return _copy(module, lambda values: values.to("cpu", copy=True)).cpu()


def keep_weights_unscaled(config: object) -> None:
    """RWKV divides its weights in place whenever it is evaluated, and would be saved so."""
    if getattr(config, "rescale_every", 0):
        config.rescale_every = 0  # type: ignore[attr-defined]
