"""Helpers that code for transformers 4.20 imports, or calls on its models."""

from typing import Collection, Optional, Sequence

import torch
import transformers
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

NO_DOCSTRING = ""
string_classes = (str, bytes)


class AutoModelWithLMHead:
    """A seq2seq, a masked or a causal model, whichever the family has first."""

    @staticmethod
    def _auto_class(config: PretrainedConfig) -> type[PreTrainedModel]:
        if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForSeq2SeqLM
        if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            return transformers.AutoModelForMaskedLM
        return transformers.AutoModelForCausalLM

    @classmethod
    def from_config(cls, config: PretrainedConfig, **keys: object) -> PreTrainedModel:
        return cls._auto_class(config).from_config(config, **keys)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str, *args: object, **keys: object
    ) -> PreTrainedModel:
        name, config = pretrained_model_name_or_path, keys.get("config")
        if not isinstance(config, PretrainedConfig):
            config = transformers.AutoConfig.from_pretrained(name, **keys)
        return cls._auto_class(config).from_pretrained(name, *args, **keys)


def torch_int_div(dividend: Tensor, divisor: Tensor) -> Tensor:
    return torch.div(dividend, divisor, rounding_mode="floor")


def find_pruneable_heads_and_indices(
    heads: Collection[int], n_heads: int, head_size: int, already_pruned_heads: set[int]
) -> tuple[set[int], Tensor]:
    new = set(heads) - already_pruned_heads
    places = {head - sum(gone < head for gone in already_pruned_heads) for head in new}
    kept = [place for place in range(n_heads) if place not in places]
    return new, torch.arange(n_heads * head_size).view(n_heads, -1)[kept].flatten()


def top_k_top_p_filtering(
    logits: Tensor,
    top_k: int = 0,
    top_p: float = 1.0,
    filter_value: float = -float("inf"),
    min_tokens_to_keep: int = 1,
) -> Tensor:
    if top_k > 0:
        logits = transformers.TopKLogitsWarper(top_k, filter_value, min_tokens_to_keep)(
            None, logits
        )
    if 0 <= top_p < 1:
        logits = transformers.TopPLogitsWarper(top_p, filter_value, min_tokens_to_keep)(
            None, logits
        )
    return logits


def _by_head(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """From (batch, keys) or (batch, queries, keys) to (batch, 1, queries or 1, keys)."""
    return (mask[:, None] if mask.dim() == 3 else mask[:, None, None]).to(dtype)


def get_extended_attention_mask(
    self: PreTrainedModel,
    attention_mask: Tensor,
    input_shape: Sequence[int],
    device: Optional[torch.device] = None,
    dtype: Optional[torch.dtype] = None,
) -> Tensor:
    visible = _by_head(attention_mask, dtype or self.dtype)
    if attention_mask.dim() == 2 and getattr(self.config, "is_decoder", False):
        queries, keys = input_shape[1], attention_mask.size(1)
        visible = visible * visible.new_ones(queries, keys).tril(keys - queries)
    return (1 - visible) * -10000.0


def invert_attention_mask(self: PreTrainedModel, encoder_attention_mask: Tensor) -> Tensor:
    hidden = -1e4 if self.dtype == torch.float16 else -1e9
    return (1 - _by_head(encoder_attention_mask, self.dtype)) * hidden


def get_head_mask(
    self: PreTrainedModel,
    head_mask: Optional[Tensor],
    num_hidden_layers: int,
    *unused: bool,
    **also: bool,
) -> list[None]:
    if head_mask is not None:
        raise ValueError("transformers no longer masks heads. Pass None as `head_mask`.")
    return [None] * num_hidden_layers
