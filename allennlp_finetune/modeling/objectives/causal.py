"""Predicting each token from those before it."""

from typing import Callable, ClassVar, Mapping

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from allennlp_finetune.modeling.objectives.base import Objective
from allennlp_finetune.modeling.objectives.batch import NO_TARGET, TokenBatch


def causal_labels(rows: TokenBatch) -> Tensor:
    """Each position's label is the next token, if that is a target.

    tokens  a  b  c  d  <pad>
    target  .  .  x  x  .
    label   .  c  d  .  .
    """
    is_target = rows.target_mask & rows.attention_mask
    if rows.position_ids is not None:
        is_target = is_target & (rows.position_ids > 0)
    labels = torch.full_like(rows.input_ids, NO_TARGET)
    labels[:, :-1] = rows.input_ids.masked_fill(~is_target, NO_TARGET)[:, 1:]
    return labels


class CausalObjective(Objective):
    name = "causal"
    auto_class = transformers.AutoModelForCausalLM
    known_configs = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    lora_defaults: ClassVar[Mapping[str, str]] = {"task_type": "CAUSAL_LM"}
    is_autoregressive = True
    frames_rows = False

    def __init__(self, tokenizer: PreTrainedTokenizerBase, mask_probability: float) -> None:
        """The labels come from the rows alone."""

    def ids_and_labels(self, rows: TokenBatch, seed: Callable[[], int]) -> tuple[Tensor, Tensor]:
        return rows.input_ids, causal_labels(rows)

    def labels_for_transformers(self, labels: Tensor) -> Tensor:
        return labels.roll(1, dims=1)  # the model shifts them back

    def target_mask(self, rows: TokenBatch, labels: Tensor) -> Tensor:
        return rows.target_mask

    def score(
        self, transformer: PreTrainedModel, row: TokenBatch, inputs: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        labels = causal_labels(row)
        is_scored = labels != NO_TARGET
        return transformer(**inputs).logits[is_scored], labels[is_scored]

    def has_blanks(self, text: str) -> bool:
        return False
