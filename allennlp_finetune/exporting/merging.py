"""Merges low-rank adapters into a copy of their model, whose weights are plain floats."""

import copy
from typing import Optional

import torch
from torch import Tensor
from transformers import PreTrainedModel

from allennlp_finetune.copies import copy_on_cpu, fill, named_tensors
from allennlp_finetune.modeling import quantization
from allennlp_finetune.modeling.loading import load_options
from allennlp_finetune.modeling.lora import with_adapter_like
from allennlp_finetune.modeling.ties import correct_declared_tie


def dequantized_copy(model: PreTrainedModel, adapted: Optional[torch.nn.Module]) -> PreTrainedModel:
    """On the CPU, with the values that the quantised weights stand for, and the adapters merged.

    Quantising the sum again would round most of what the adapters have learned away.
    """
    config, tensors = copy.deepcopy(model.config), named_tensors(model)
    del config.quantization_config
    with torch.device("meta"):
        plain = type(model)._from_config(config, **load_options(model.dtype))
    plain.generation_config = copy.deepcopy(getattr(model, "generation_config", None))
    handle = None if adapted is None else with_adapter_like(plain, adapted)

    def value_of(name: str, empty: Tensor) -> Tensor:
        path, _, last = name.rpartition(".")
        layer = model.get_submodule(path)
        if last != "weight" or not quantization.is_quantized(layer):
            return tensors[name].detach().to("cpu", copy=True)
        weight = quantization.dequantized(layer).to("cpu", empty.dtype)
        # GPT-2's layers hold their weights the other way round.
        is_linear = isinstance(plain.get_submodule(path), torch.nn.Linear)
        return weight if is_linear else weight.t().contiguous()

    fill(plain.eval(), value_of)
    return plain if handle is None else _merged(handle)


def merged_copy(adapted: torch.nn.Module) -> PreTrainedModel:
    """A plain transformers model on the CPU, with the adapters added into its weights."""
    return _merged(copy_on_cpu(adapted))


def _merged(adapted: torch.nn.Module) -> PreTrainedModel:
    # peft merges in place, so a weight that two layers share would get the changes of both.
    owners: dict[torch.nn.Parameter, list[tuple[torch.nn.Module, str]]] = {}
    for module in adapted.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in owners:
                setattr(module, name, torch.nn.Parameter(weight.detach().clone()))
            owners.setdefault(weight, []).append((module, name))
    was_tied = getattr(adapted.get_base_model().config, "tie_word_embeddings", False)
    merged = adapted.merge_and_unload()
    kept = set(merged.modules())
    # transformers saves a shared table once, and refuses other shared weights.
    for sharers in owners.values():
        places = [(module, name) for module, name in sharers if module in kept]
        is_table = any(isinstance(module, torch.nn.Embedding) for module, _ in places)
        if is_table and all(torch.equal(getattr(*places[0]), getattr(*one)) for one in places):
            for module, name in places:
                setattr(module, name, getattr(*places[0]))
    first, second = merged.get_input_embeddings(), merged.get_output_embeddings()
    if was_tied and hasattr(second, "weight"):
        if torch.equal(first.weight, second.weight):
            merged.config.tie_word_embeddings, second.weight = True, first.weight
        else:
            correct_declared_tie(merged)
    return merged
