"""BERT's layers, for code that calls them itself. Only a layer that AllenNLP builds is changed."""

import importlib
import inspect
from types import ModuleType
from typing import TYPE_CHECKING, ContextManager

from allennlp_compat.building import is_building, while_building
from allennlp_compat.patch import patch

if TYPE_CHECKING:
    from torch import nn

_FAMILIES = ("Bert", "Camembert", "Electra", "Roberta", "XLMRoberta")
_OLD_ARGUMENTS = (
    "attention_mask",
    "head_mask",
    "encoder_hidden_states",
    "encoder_attention_mask",
    "past_key_value",
    "output_attentions",
)
# An encoder passes its keyword arguments on to its layers, and expects today's behaviour.
_MARK = "is_called_by_encoder"
_Args = tuple[object, ...]
_Keys = dict[str, object]


def _take_old_arguments(layer: "nn.Module", args: _Args, keys: _Keys) -> tuple[_Args, _Keys]:
    if _MARK in keys:
        return args, keys
    keys = {**dict(zip(_OLD_ARGUMENTS, args[1:])), **keys}
    for name in ("head_mask", "past_key_value"):
        if keys.pop(name, None) is not None:
            raise ValueError(f"{type(layer).__name__} no longer takes `{name}`. Pass None.")
    return args[:1], keys


def _return_tuple(layer: "nn.Module", args: _Args, keys: _Keys, output: object) -> object:
    return output if _MARK in keys or isinstance(output, tuple) else (output,)


def _refuse_second_sequence(attention: "nn.Module", args: _Args, keys: _Keys) -> None:
    if keys.get("encoder_hidden_states") is not None:
        raise ValueError(
            f"{type(attention).__name__} now ignores `encoder_hidden_states`. Build the attention "
            "with `is_cross_attention=True`, or use the family's CrossAttention."
        )


def _mark_call(encoder: "nn.Module", args: _Args, keys: _Keys) -> tuple[_Args, _Keys]:
    return args, {**keys, _MARK: True}


def _runs_as(module: "nn.Module", role: str) -> bool:
    forward = getattr(type(module), "forward", None)
    names = (f"{family}{role}.forward" for family in _FAMILIES)
    return getattr(forward, "__qualname__", "") in names and forward.__module__.startswith(
        "transformers."
    )


def _adapt(parent: "nn.Module", name: str, child: "nn.Module") -> None:
    """Called whenever a module gets a child."""
    for module in (parent, child) if is_building() else ():
        if _runs_as(module, "Encoder") and _mark_call not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_mark_call, with_kwargs=True)
        if _runs_as(module, "SelfAttention") and not module._forward_pre_hooks:
            module.register_forward_pre_hook(_refuse_second_sequence, with_kwargs=True)
        if _runs_as(module, "Layer") and _return_tuple not in module._forward_hooks.values():
            module.register_forward_pre_hook(_take_old_arguments, with_kwargs=True)
            module.register_forward_hook(_return_tuple, with_kwargs=True)


def layers_return_tensors() -> bool:
    layer = importlib.import_module("transformers.models.bert.modeling_bert").BertLayer
    return "output_attentions" not in inspect.signature(layer.forward).parameters


@patch(
    "allennlp.common.from_params",
    reason="BERT's layers now return a tensor, so `layer(x)[0]` silently takes the first row",
    needed=layers_return_tensors,
)
def bert_layers_return_tuples(module: ModuleType) -> None:
    @while_building
    def change() -> ContextManager[object]:
        from torch.nn.modules.module import register_module_module_registration_hook

        return register_module_module_registration_hook(_adapt)
