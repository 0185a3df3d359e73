"""Merges low-rank adapters into a copy of their model."""

import torch
from transformers import PreTrainedModel

from allennlp_finetune.copies import copy_on_cpu
from allennlp_finetune.modeling.ties import declare_untied


def merged_copy(adapted: torch.nn.Module) -> PreTrainedModel:
    """A plain transformers model on the CPU, with the adapters added into its weights."""
    adapted = copy_on_cpu(adapted)
    # peft merges in place, so a weight that two layers share would get the changes of both.
    seen = set()
    for module in adapted.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in seen:
                setattr(module, name, torch.nn.Parameter(weight.detach().clone()))
            seen.add(weight)
    was_tied = getattr(adapted.get_base_model().config, "tie_word_embeddings", False)
    merged = adapted.merge_and_unload()
    first, second = merged.get_input_embeddings(), merged.get_output_embeddings()
    if was_tied and hasattr(second, "weight"):
        if torch.equal(first.weight, second.weight):
            merged.config.tie_word_embeddings, second.weight = True, first.weight
        else:
            declare_untied(merged)
    return merged
