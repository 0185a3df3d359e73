"""A project's own subclass of `PreTrainedModel`, written for transformers 4.

Version 5 builds a model without values, and expects it to call `post_init`, declare its ties, and
fill all its tensors in `_init_weights`. An older class would crash, or keep uninitialised memory.
"""

import inspect
import itertools
from types import ModuleType
from typing import TYPE_CHECKING, Iterable

from allennlp_compat.building import is_building, wrap_while_building
from allennlp_compat.patch import Original, add_missing, around, patch
from allennlp_compat.patches.transformers_models import model_class

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def _is_custom(kind: type) -> bool:
    return not kind.__module__.startswith("transformers.")


def _calls(kinds: Iterable[type]) -> set[str]:
    """The names in these classes' own constructors."""
    constructors = (inspect.unwrap(vars(one).get("__init__", len)) for one in kinds)
    return {
        name for one in constructors if inspect.isfunction(one) for name in one.__code__.co_names
    }


def _is_old(kind: type) -> bool:
    """Outside a config, only a class that ends in `init_weights`, or never calls `post_init`."""
    if not _is_custom(kind):
        return False
    own = _calls(filter(_is_custom, kind.__mro__))
    is_unfinished = "post_init" not in (own if "init_weights" in own else _calls(kind.__mro__))
    return is_building() or is_unfinished


def _declare_ties(model: "PreTrainedModel") -> None:
    """Version 4 tied whatever `get_output_embeddings` gave, and BERT's head shared its bias."""
    if isinstance(model._tied_weights_keys, dict):
        return
    model._tied_weights_keys = None
    is_named = type(model).get_output_embeddings is not model_class().get_output_embeddings
    head = model.get_output_embeddings() if is_named else None
    if head is None:
        return
    paths = {module: path for path, module in model.named_modules()}
    ties = {f"{paths[head]}.weight": f"{paths[model.get_input_embeddings()]}.weight"}
    owner = paths[head].rpartition(".")[0]
    if owner and head.bias is not None and "bias" in model.get_submodule(owner)._parameters:
        ties[f"{paths[head]}.bias"] = f"{owner}.bias"
    model._tied_weights_keys = ties


class _LatePostInit:
    """`all_tied_weights_keys`, which `post_init` would have set on the model itself."""

    def __get__(self, model: "PreTrainedModel", kind: type) -> object:
        if model is None or not _is_custom(kind):
            raise AttributeError("all_tied_weights_keys")
        vars(model)["init_weights"] = lambda: None  # that is the constructor's business
        try:
            _declare_ties(model)
            model_class().post_init(model)
        finally:
            del vars(model)["init_weights"]
        return vars(model)["all_tied_weights_keys"]


def _post_init(original: Original, model: "PreTrainedModel") -> None:
    if is_building() and _is_custom(type(model)):
        _declare_ties(model)
    original(model)


@patch(
    "allennlp.common.from_params",
    reason="an old subclass of PreTrainedModel does not load, or loses what its constructor made",
    needed=lambda: hasattr(model_class(), "_move_missing_keys_from_meta_to_device"),
)
def old_model_subclasses(module: ModuleType) -> None:
    import torch

    add_missing(model_class(), {"all_tied_weights_keys": _LatePostInit()})
    wrap_while_building(model_class(), "post_init", _post_init)

    @around(model_class(), "get_init_context")
    def with_values(
        original: Original,
        kind: type,
        dtype: object,
        is_quantized: bool,
        *args: object,
        **keys: object,
    ) -> object:
        contexts = original(kind, dtype, is_quantized, *args, **keys)
        if is_quantized or not _is_old(kind):
            return contexts
        return [one for one in contexts if not isinstance(one, torch.device)]

    @around(model_class(), "_move_missing_keys_from_meta_to_device")
    def keep_values(
        original: Original, model: "PreTrainedModel", *args: object, **keys: object
    ) -> None:
        tensors = itertools.chain(model.parameters(), model.buffers())
        if not _is_old(type(model)) or any(tensor.is_meta for tensor in tensors):
            original(model, *args, **keys)
