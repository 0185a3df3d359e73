"""The `transformer_tagger` model."""

from typing import Any, Dict, Iterable, Optional, Sequence

import torch
from allennlp.common.util import JsonDict
from allennlp.data import Vocabulary
from allennlp.models import Model
from torch import Tensor
from transformers import PretrainedConfig

from allennlp_finetune.modeling.heads import TAGGER
from allennlp_finetune.modeling.objectives import NO_TARGET
from allennlp_finetune.modeling.relabelling import Labels
from allennlp_finetune.modeling.speedups.pruning import find_prunable
from allennlp_finetune.modeling.tasks import losses
from allennlp_finetune.modeling.tasks.example import (
    CONTINUES,
    NO_WORD,
    STARTS,
    Example,
    TaggedText,
)
from allennlp_finetune.modeling.tasks.metrics import TagMetrics
from allennlp_finetune.modeling.tasks.model import TaskModel, labels_in, real_tokens
from allennlp_finetune.modeling.tasks.spans import OUTSIDE, AsBio, Scheme
from allennlp_finetune.registration import register

#: A later piece's share of the loss. Left untrained, the pieces of a link or a handle become
#: entities. At a full share, one link would outweigh the rest of its sentence.
LATER_PIECES = 0.3


def _share_of(word: Optional[str]) -> float:
    """Of a piece that starts this word, or none."""
    return LATER_PIECES if word is None else 1.0


def tagged_text_of(config: PretrainedConfig) -> Optional[TaggedText]:
    stored = (getattr(config, "task_specific_params", None) or {}).get(TAGGER.pipeline, {})
    return TaggedText(**stored) if stored.keys() == set(TaggedText._fields) else None


@register(Model, "transformer_tagger")
class TransformerTagger(TaskModel):
    """transformers' own token classifier, read wherever a pipeline reads it."""

    default_predictor = "transformer_tagger"
    head = TAGGER

    def __init__(self, vocab: Vocabulary, model_name: str, **kwargs: Any) -> None:
        super().__init__(vocab, model_name, **kwargs)

    def _as_bio(self) -> Optional[AsBio]:
        tags = labels_in(self.vocab)
        scheme = Scheme(tags)
        if not (scheme.marks_spans and self.defaults.tags_raw_text):
            return None
        return AsBio(tags, self._speller(parsed[1] for parsed in map(scheme.parse, tags) if parsed))

    def _wanted_labels(self) -> Labels:
        bio, tags = self._as_bio(), labels_in(self.vocab)
        names = sorted(set(map(self._speller(tags), tags))) if bio is None else bio.labels
        return Labels(tuple(names), "single_label", self._is_exact)

    def _set_up_labels(self) -> None:
        #: Of the head's labels.
        self.scheme = Scheme(self.labels, needs_prefix=not self.defaults.tags_raw_text)
        bio = self._as_bio()
        # A head that was trained on other tags, such as BIOES, keeps them.
        is_bio = all(label[:2] in ("B-", "I-") for label in self.labels if self.scheme.parse(label))
        self._bio = bio if is_bio else None
        self._continuations = {
            parsed[1]: label
            for label in self.labels
            if (parsed := self.scheme.parse(label)) and parsed[0] == "I"
        }

    def new_metrics(self) -> TagMetrics:
        return TagMetrics(self.scheme)

    @property
    def tagged_text(self) -> Optional[TaggedText]:
        return tagged_text_of(self.transformer.config)

    def note_tagged_text(self, text: TaggedText) -> None:
        self.transformer.config.task_specific_params = {TAGGER.pipeline: text._asdict()}

    def label_for(self, label: str, is_exact: bool = False) -> str:
        return super().label_for(label if self._bio is None else self._bio.label(label), is_exact)

    def _merged_as(self, label: str) -> str:
        """BIOES loses its E and S too, but those are no spellings."""
        parsed = Scheme(labels_in(self.vocab)).parse(label) if self._bio else None
        return f"{parsed and parsed[0]} {self.label_for(label)}"

    def labels_of(self, example: Example) -> list[str]:
        tags: Sequence[str] = example.labels or ()
        tags = tags if self._bio is None else self._bio.of(tags)
        return [TaskModel.label_for(self, tag, example.has_exact_labels) for tag in tags]

    def written(self, labels: Sequence[str]) -> list[str]:
        """A sentence's labels, in the scheme and the spelling of the data."""
        return list(labels) if self._bio is None else self._bio.written(labels)

    def _continued(self, label: str) -> str:
        """The label of a later piece, in a word or a token that starts with this one."""
        parsed = self.scheme.parse(label) if self.scheme.marks_spans else None
        return label if parsed is None else self._continuations.get(parsed[1], f"I-{parsed[1]}")

    def _pieces(self, example: Example) -> list[tuple[Optional[str], str]]:
        """For each piece, the word that it starts, and its label."""
        labels, word = self.labels_of(example), -1
        pieces: list[tuple[Optional[str], str]] = []
        for role in example.pieces or [STARTS] * len(labels):
            word += role == STARTS
            if role == STARTS:
                pieces.append((example.inputs[word], labels[word]))
            elif role == CONTINUES:
                pieces.append((None, self._continued(labels[word])))
            elif not self.scheme.marks_spans:
                pieces.append((None, ""))
            else:
                is_inside = word >= 0 and labels[word + 1] == self._continued(labels[word])
                pieces.append((None, labels[word + 1] if is_inside else OUTSIDE))
        return pieces

    def trained_labels(self, example: Example) -> Iterable[tuple[str, float]]:
        return ((label, _share_of(word)) for word, label in self._pieces(example))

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
        """Each piece's `logits`. With tags also the mean `loss`, and its weight as `num_tokens`."""
        mask = real_tokens(input_ids, attention_mask)
        is_read = torch.zeros_like(mask).scatter_(1, word_positions.clamp(min=0), True)
        logits = self._logits(input_ids, mask, token_type_ids, is_read)
        places = word_positions.clamp(min=0)[..., None].expand(-1, -1, logits.size(-1))
        logits, is_word = logits.gather(1, places), word_positions != NO_WORD
        # A token that holds two words has one tag, which is that of the first.
        repeats = torch.nn.functional.pad(word_positions[:, 1:] == word_positions[:, :-1], (1, 0))
        outputs = {"logits": logits.detach(), "word_mask": is_word, "shares_token": repeats}
        if examples is None or not self._are_labelled(examples):
            return outputs
        targets, shares = [], []
        for example, tags, row in zip(examples, self._tags(outputs), repeats.tolist()):
            self.targets_of(example)
            words, gold = map(list, zip(*self._pieces(example)))
            self._metrics(example, words, gold, tags)
            for word, label, is_repeat in zip(words, gold, row):
                targets.append(NO_TARGET if is_repeat else self._ids.get(label, NO_TARGET))
                shares.append(_share_of(word))
        keys = self.label_smoothing, self._weights(), shares if min(shares) < 1 else None
        return {**outputs, **self._mean(*losses.one_label(logits[is_word], targets, *keys))}

    def _tags(self, outputs: JsonDict) -> list[list[str]]:
        best, counts = outputs["logits"].argmax(-1).tolist(), outputs["word_mask"].sum(1).tolist()
        is_shared = outputs["shares_token"].tolist()
        return [
            [
                self._continued(self.labels[index]) if repeats else self.labels[index]
                for index, repeats in zip(row[:count], shared)
            ]
            for row, shared, count in zip(best, is_shared, counts)
        ]

    def make_output_human_readable(self, output_dict: JsonDict) -> JsonDict:
        """Adds `tags`, the head's label for each piece."""
        return {**output_dict, "tags": self._tags(output_dict)}
