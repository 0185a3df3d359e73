"""The `transformer_tagger` model."""

import logging
from typing import Any, Dict, Iterable, Optional

import torch
from allennlp.common.util import JsonDict
from allennlp.data import Vocabulary
from allennlp.models import Model
from torch import Tensor

from allennlp_finetune.modeling.heads import TAGGER
from allennlp_finetune.modeling.relabelling import Labels
from allennlp_finetune.modeling.speedups.pruning import find_prunable
from allennlp_finetune.modeling.tasks import losses
from allennlp_finetune.modeling.tasks.example import NO_WORD, Example
from allennlp_finetune.modeling.tasks.metrics import TagMetrics
from allennlp_finetune.modeling.tasks.model import TaskModel, labels_in, real_tokens
from allennlp_finetune.modeling.tasks.spans import Scheme
from allennlp_finetune.registration import register

logger = logging.getLogger(__name__)


@register(Model, "transformer_tagger")
class TransformerTagger(TaskModel):
    """transformers' own token classifier, read at the first token of each word."""

    default_predictor = "transformer_tagger"
    head = TAGGER

    def __init__(self, vocab: Vocabulary, model_name: str, **kwargs: Any) -> None:
        super().__init__(vocab, model_name, **kwargs)
        self.scheme = Scheme(self.labels)
        self._metrics = TagMetrics(self.scheme)
        if self.scheme.marks_spans and self.scheme.others and not self._awaits_stored_weights:
            logger.warning(
                f"The tags {', '.join(map(repr, self.scheme.others[:5]))} have no prefix such as "
                "B-, so they are learned, but mark no span. If they should, correct the data."
            )

    def _wanted_labels(self) -> Labels:
        return Labels(labels_in(self.vocab), "single_label")

    def is_expected(self, label: str, known: Iterable[str]) -> bool:
        """A rare type may have no span of several words in the training data."""
        types = {parsed[1] for parsed in map(self.scheme.parse, known) if parsed}
        parsed = self.scheme.parse(label)
        return parsed is not None and parsed[1] in types and label[0] in {tag[0] for tag in known}

    def _find_prunable(self, inputs: dict[str, Tensor]) -> list[str]:
        return find_prunable(self.transformer, inputs)

    def forward(
        self,
        input_ids: Tensor,
        word_positions: Tensor,
        attention_mask: Optional[Tensor] = None,
        token_type_ids: Optional[Tensor] = None,
        examples: Optional[list[Example]] = None,
    ) -> Dict[str, Tensor]:
        """Each word's `logits`. With tags also the mean `loss`, and its weight as `num_tokens`."""
        mask = real_tokens(input_ids, attention_mask)
        is_read = torch.zeros_like(mask).scatter_(1, word_positions.clamp(min=0), True)
        logits = self._logits(input_ids, mask, token_type_ids, is_read)
        places = word_positions.clamp(min=0)[..., None].expand(-1, -1, logits.size(-1))
        logits, is_word = logits.gather(1, places), word_positions != NO_WORD
        outputs = {"logits": logits.detach(), "word_mask": is_word}
        if examples is None or not self._are_labelled(examples):
            return outputs
        targets = [target for example in examples for target in self.targets_of(example)]
        loss = losses.one_label(logits[is_word], targets, self.label_smoothing, self._weights())
        for example, tags in zip(examples, self._tags(outputs)):
            self._metrics(example, tags)
        return {**outputs, **self._mean(*loss)}

    def _tags(self, outputs: JsonDict) -> list[list[str]]:
        rows = zip(outputs["logits"].argmax(-1).tolist(), outputs["word_mask"].sum(1).tolist())
        return [[self.labels[index] for index in row[:count]] for row, count in rows]

    def make_output_human_readable(self, output_dict: JsonDict) -> JsonDict:
        return {**output_dict, "tags": self._tags(output_dict)}
