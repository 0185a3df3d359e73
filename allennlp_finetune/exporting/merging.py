"""Merges low-rank adapters into a copy of their model."""

import torch
from transformers import PreTrainedModel

from allennlp_finetune.copies import copy_on_cpu
from allennlp_finetune.modeling.ties import correct_declared_tie


def merged_copy(adapted: torch.nn.Module) -> PreTrainedModel:
    """A plain transformers model on the CPU, with the adapters added into its weights."""
    adapted = copy_on_cpu(adapted)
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
