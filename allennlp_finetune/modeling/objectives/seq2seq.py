"""Predicting each token of a completion from those before it, and from an encoder's prompt."""

from typing import Callable, ClassVar, Mapping

import torch
import transformers
from allennlp.common.checks import ConfigurationError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from allennlp_finetune.modeling.objectives.base import Objective
from allennlp_finetune.modeling.objectives.batch import NO_TARGET, TokenBatch


def _side(ids: Tensor, is_chosen: Tensor, padding: int) -> Tensor:
    rows = ids[is_chosen].split(is_chosen.sum(1).tolist())
    return pad_sequence(list(rows), batch_first=True, padding_value=padding)


def decoder_inputs(transformer: PreTrainedModel, labels: Tensor) -> Tensor:
    """The labels a step later, behind the model's own start. mBART takes it from their end."""
    config = transformer.config
    if hasattr(transformer, "prepare_decoder_input_ids_from_labels"):
        return transformer.prepare_decoder_input_ids_from_labels(labels)
    before = labels[:, :-1].masked_fill(labels[:, :-1] == NO_TARGET, config.pad_token_id)
    return torch.nn.functional.pad(before, (1, 0), value=config.decoder_start_token_id)


class Seq2SeqObjective(Objective):
    """A row holds a prompt and then its completion, as for a causal model, and is parted here.

    tokens   a b </s> X Y </s>        capitals and the last </s> are targets
    encoder  a b </s>
    decoder  <start> X Y
    labels   X Y </s>
    """

    name = "seq2seq"
    auto_class = transformers.AutoModelForSeq2SeqLM
    known_configs = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    lora_defaults: ClassVar[Mapping[str, str]] = {"task_type": "SEQ_2_SEQ_LM"}
    is_autoregressive = True
    frames_rows = True
    has_encoder = True

    def __init__(self, tokenizer: PreTrainedTokenizerBase, mask_probability: float) -> None:
        self._padding = tokenizer.pad_token_id or 0
        self._sample_target = tokenizer(text_target="a")["input_ids"]

    def set_up(self, transformer: PreTrainedModel) -> None:
        """`generate` must start the decoder with the token that training does."""
        try:
            start = decoder_inputs(transformer, torch.tensor([self._sample_target]))[0, 0]
        except (AttributeError, TypeError, ValueError) as error:
            raise ConfigurationError(
                f"The config of {transformer.name_or_path!r} lacks 'decoder_start_token_id' or "
                f"'pad_token_id'. Set them in the model's 'config_overrides'. ({error})"
            ) from error
        transformer.generation_config.decoder_start_token_id = int(start)

    def _labels(self, rows: TokenBatch) -> Tensor:
        return _side(rows.input_ids, rows.attention_mask & rows.target_mask, NO_TARGET)

    def inputs(self, transformer: PreTrainedModel, rows: TokenBatch) -> dict[str, Tensor]:
        is_prompt = rows.attention_mask & ~rows.target_mask
        if not is_prompt.any(1).all():
            raise ValueError("A seq2seq model needs a prompt: give a 'target_mask' that has one.")
        return {
            "input_ids": _side(rows.input_ids, is_prompt, self._padding),
            "attention_mask": _side(is_prompt.long(), is_prompt, 0),
            "decoder_input_ids": decoder_inputs(transformer, self._labels(rows)),
        }

    @staticmethod
    def probe_inputs(ids: Tensor) -> dict[str, Tensor]:
        return {"input_ids": ids, "decoder_input_ids": ids}

    def ids_and_labels(self, rows: TokenBatch, seed: Callable[[], int]) -> tuple[Tensor, Tensor]:
        is_prompt = rows.attention_mask & ~rows.target_mask
        return _side(rows.input_ids, is_prompt, self._padding), self._labels(rows)

    def labels_for_transformers(self, labels: Tensor) -> Tensor:
        return labels

    def target_mask(self, rows: TokenBatch, labels: Tensor) -> Tensor:
        return rows.target_mask

    def score(
        self, transformer: PreTrainedModel, row: TokenBatch, inputs: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        return transformer(**inputs).logits[0], self._labels(row)[0]

    def has_blanks(self, text: str) -> bool:
        return False
