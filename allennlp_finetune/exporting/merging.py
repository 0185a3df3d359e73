"""Merges low-rank adapters into a copy of their model."""

import copy

import torch
from transformers import PreTrainedModel


def merged_copy(adapted: torch.nn.Module) -> PreTrainedModel:
    """A plain transformers model with the adapters added into its weights."""
    adapted = copy.deepcopy(adapted)
    transformer = adapted.get_base_model()
    ends = [transformer.get_input_embeddings(), transformer.get_output_embeddings()]
    has_adapted_end = any(type(end).__module__.startswith("peft.") for end in ends)
    if has_adapted_end and getattr(transformer.config, "tie_word_embeddings", False):
        # A change to one end of a tie must not reach the other, now or when it is loaded.
        output = getattr(ends[1], "base_layer", ends[1])
        if isinstance(output, torch.nn.Linear):
            output.weight = torch.nn.Parameter(output.weight.detach().clone())
        transformer.config.tie_word_embeddings = False
    return adapted.merge_and_unload()
