"""A norm or an activation keeps its input for the backward pass, and the next layer its output.

The output is cheap to make again from the input, so a large batch need not hold both.
"""

from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Iterator, Optional

import torch
from torch import Tensor

from allennlp_finetune.modeling.speedups.gelu import TanhGelu

# A smaller batch's activations weigh little beside the weights and the optimizer's state.
FEWEST_POSITIONS = 2048
_CHEAP_LAYERS = (torch.nn.LayerNorm, torch.nn.GELU, torch.nn.SiLU, TanhGelu)
_CHEAP_IN_TRANSFORMERS = ("GELUActivation", "SiLUActivation")
_watcher: ContextVar[Optional[Callable[[Tensor], Any]]] = ContextVar("watcher", default=None)


def _keep(tensor: Tensor) -> Callable[[], Tensor]:
    """With the check for in-place changes, which autograd leaves out under hooks."""
    kept, version = tensor.detach(), tensor._version

    def give_back() -> Tensor:
        if kept._version != version:
            raise RuntimeError("A tensor that the backward pass needs was changed in place.")
        return kept

    return give_back


def _note_origin(module: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
    # Where autocast changes the type, the backward pass would not repeat that.
    if len(args) == 1 and output is not args[0] and output.dtype == args[0].dtype:
        if output._base is None and output.is_contiguous():
            vars(output)["origin"] = (module, _keep(args[0]), output._version)


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    whole = tensor if tensor._base is None else tensor._base
    module, given, version = vars(whole).get("origin", (None, None, None))
    is_made_again, watcher = version == whole._version, _watcher.get()
    if watcher is not None:
        watcher(given() if is_made_again else tensor)
    if not is_made_again:
        return _keep(tensor)
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()

    def make_again() -> Tensor:
        with torch.no_grad():
            return module.forward(given()).as_strided(*layout)

    return make_again


def pays(positions: Tensor) -> bool:
    return positions.device.type == "cpu" and positions.numel() >= FEWEST_POSITIONS


@contextmanager
def cheap_layers(transformer: Any) -> Iterator[None]:
    """A forward pass in here keeps no output of such a layer."""
    with ExitStack() as stack:
        for module in transformer.modules():
            kind = type(module)
            is_cheap = kind in _CHEAP_LAYERS or kind.__name__ in _CHEAP_IN_TRANSFORMERS
            # Another hook may change the output, which the module alone would then not give.
            if is_cheap and not module._forward_hooks:
                stack.enter_context(module.register_forward_hook(_note_origin))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_pack, lambda get: get()))
        yield


@contextmanager
def watching_kept(watcher: Callable[[Tensor], Any]) -> Iterator[None]:
    """Show `watcher` all that is kept. torch's hooks alone would be hidden by `cheap_layers`."""

    def pack(tensor: Tensor) -> Tensor:
        watcher(tensor)
        return tensor.detach()

    token = _watcher.set(watcher)
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            yield
    finally:
        _watcher.reset(token)
