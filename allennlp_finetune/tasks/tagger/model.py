"""The `transformer_tagger` model."""

import dataclasses
import functools
from typing import Any, Dict, Iterable, Optional, Sequence

import torch
from allennlp.common.util import JsonDict
from allennlp.data import TensorDict, Vocabulary
from allennlp.models import Model
from torch import Tensor

from allennlp_finetune.backbone.heads import TAGGER, Labels
from allennlp_finetune.backbone.objectives import NO_TARGET
from allennlp_finetune.backbone.speedups.pruning import find_prunable
from allennlp_finetune.base.registration import register
from allennlp_finetune.base.transfer import cpu_copy, to_device
from allennlp_finetune.tasks.labelled.annotation import CONTINUES, NO_WORD, STARTS, Annotation
from allennlp_finetune.tasks.labelled.head_rows import HeadRows
from allennlp_finetune.tasks.labelled.model import LabelledModel, labels_in, real_tokens
from allennlp_finetune.tasks.tagger.metrics import TagMetrics
from allennlp_finetune.tasks.tagger.raw_text import TaggedText
from allennlp_finetune.tasks.tagger.span_rows import later_tokens
from allennlp_finetune.tasks.tagger.spans import OUTSIDE, AsBio, Scheme

#: A later piece's share of the loss. Left untrained, the pieces of a link or a handle become
#: entities. At a full share, one link would outweigh the rest of its sentence.
LATER_PIECES = 0.3
#: For each piece, the word that it starts, and its label.
Pieces = list[tuple[Optional[str], str]]


def _share_of(word: Optional[str]) -> float:
    """Of a piece that starts this word, or none."""
    return LATER_PIECES if word is None else 1.0


def _repeats(positions: Tensor) -> Tensor:
    """A token that holds two words has one tag, which is that of the first."""
    return torch.nn.functional.pad(positions[:, 1:] == positions[:, :-1], (1, 0))


@register(Model, "transformer_tagger")
class TransformerTagger(LabelledModel):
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
        params = getattr(self.transformer.config, "task_specific_params", None) or {}
        stored = params.get(TAGGER.pipeline, {})
        is_ours = stored.keys() | {"keeps_spacing"} == set(TaggedText._fields)
        return TaggedText(**stored) if is_ours else None

    def note_tagged_text(self, text: TaggedText) -> None:
        stored = {key: value for key, value in text._asdict().items() if value}
        self.transformer.config.task_specific_params = {TAGGER.pipeline: stored}

    def label_for(self, label: str, is_exact: bool = False) -> str:
        return super().label_for(label if self._bio is None else self._bio.label(label), is_exact)

    def _merged_as(self, label: str) -> str:
        """BIOES loses its E and S too, but those are no spellings."""
        parsed = Scheme(labels_in(self.vocab)).parse(label) if self._bio else None
        return f"{parsed and parsed[0]} {self.label_for(label)}"

    def labels_of(self, example: Annotation) -> list[str]:
        tags: Sequence[str] = example.labels or ()
        tags = tags if self._bio is None or example.places else self._bio.of(tags)
        return [LabelledModel.label_for(self, tag, example.has_exact_labels) for tag in tags]

    def written(self, labels: Sequence[str]) -> list[str]:
        """A sentence's labels, in the scheme and the spelling of the data."""
        return list(labels) if self._bio is None else self._bio.written(labels)

    def _continued(self, label: str) -> str:
        """The label of a later piece, in a word or a token that starts with this one."""
        parsed = self.scheme.parse(label) if self.scheme.marks_spans else None
        return label if parsed is None else self._continuations.get(parsed[1], f"I-{parsed[1]}")

    def _pieces(self, example: Annotation) -> Pieces:
        labels, word = self.labels_of(example), -1
        if example.places is not None:
            return list(zip(example.word_starts(), labels))
        pieces: Pieces = []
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

    def _with_usual_types(self, example: Annotation) -> Annotation:
        if not example.spans:
            return example
        tags = tuple(f"B-{kind}" for *_, kind in example.spans)
        usual = self.labels_of(dataclasses.replace(example, labels=tags))
        spans = [(start, end, tag[2:]) for (start, end, _), tag in zip(example.spans, usual)]
        return dataclasses.replace(example, spans=spans)

    def trained_labels(self, example: Annotation) -> Iterable[tuple[str, float]]:
        return ((label, _share_of(word)) for word, label in self._pieces(example))

    def is_expected(self, label: str, known: Iterable[str]) -> bool:
        """A rare type may have no span of several words in the training data."""
        types = {parsed[1] for parsed in map(self.scheme.parse, known) if parsed}
        parsed = self.scheme.parse(label)
        return parsed is not None and parsed[1] in types and label[0] in {tag[0] for tag in known}

    def _find_prunable(self, inputs: dict[str, Tensor]) -> list[str]:
        return find_prunable(self.transformer, inputs)

    def _head_logits(self, batch: TensorDict) -> Tensor:
        ids, positions = batch["input_ids"], batch["word_positions"]
        mask = real_tokens(ids, batch.get("attention_mask"))
        is_read = torch.zeros(ids.shape, dtype=torch.bool)
        is_read.scatter_(1, cpu_copy(positions).clamp(min=0), True)
        logits = self._logits(ids, mask, batch.get("token_type_ids"), is_read)
        return logits.gather(1, positions.clamp(min=0)[..., None].expand(-1, -1, logits.size(-1)))

    def _targets(
        self, examples: list[Annotation], pieces: list[Pieces], repeats: Tensor
    ) -> tuple[list[int], list[float]]:
        """Each piece's label, and its share of the loss."""
        targets, shares = [], []
        for example, own, row in zip(examples, pieces, repeats.tolist()):
            self.targets_of(example)
            for (word, label), is_repeat in zip(own, row):
                targets.append(NO_TARGET if is_repeat else self._ids.get(label, NO_TARGET))
                shares.append(_share_of(word))
        return targets, shares

    def head_rows(self, batch: TensorDict, logits: Tensor) -> HeadRows:
        examples, positions = batch["examples"], cpu_copy(batch["word_positions"])
        pieces, is_word = list(map(self._pieces, examples)), positions != NO_WORD
        targets, shares = self._targets(examples, pieces, _repeats(positions))
        values, owners = logits.cpu()[is_word], is_word.nonzero()[:, 0]
        return self._rows_of_one_label(values, targets, shares, owners, examples)

    def forward(
        self,
        input_ids: Tensor,
        word_positions: Tensor,
        attention_mask: Optional[Tensor] = None,
        token_type_ids: Optional[Tensor] = None,
        examples: Optional[list[Annotation]] = None,
    ) -> Dict[str, Tensor]:
        """Each piece's `logits`. With tags also the mean `loss`, and its weight as `num_tokens`."""
        inputs = {"attention_mask": attention_mask, "token_type_ids": token_type_ids}
        inputs.update(input_ids=input_ids, word_positions=word_positions)
        logits = self._head_logits(inputs)
        positions = cpu_copy(word_positions)
        outputs = {"logits": logits.detach(), **self._masks(cpu_copy(input_ids), positions)}
        if examples is None or not self._are_labelled(examples):
            return outputs
        pieces, is_word = list(map(self._pieces, examples)), outputs["word_mask"]
        targets, shares = self._targets(examples, pieces, _repeats(positions))
        count = functools.partial(self._count, examples, pieces, outputs)
        self.metrics.count(logits.argmax(-1), count)
        rows = to_device(is_word.flatten().nonzero()[:, 0], logits.device)
        keys = self._weights(), shares if min(shares) < 1 else None
        loss = self.one_label_loss(logits.flatten(0, 1).index_select(0, rows), targets, *keys)
        return {**outputs, **self._mean(*loss)}

    def _masks(self, ids: Tensor, positions: Tensor) -> dict[str, Tensor]:
        is_inside = self._are_inside_words(ids.gather(1, positions.clamp(min=0)))
        return {"word_mask": positions != NO_WORD, "continues": _repeats(positions) | is_inside}

    def _count(
        self, examples: list[Annotation], pieces: list[Pieces], masks: JsonDict, best: Tensor
    ) -> None:
        for example, own, tags in zip(examples, pieces, self._tags(best, masks)):
            self.metrics(self._with_usual_types(example), *map(list, zip(*own)), tags)

    def count_head_rows(self, batch: TensorDict, best: Tensor) -> None:
        """Adds a batch to the metrics, from a label's id for each of its `head_rows`."""
        examples, positions = batch["examples"], batch["word_positions"]
        pieces, masks = (
            list(map(self._pieces, examples)),
            self._masks(batch["input_ids"], positions),
        )
        has_target = (
            torch.tensor(self._targets(examples, pieces, _repeats(positions))[0]) != NO_TARGET
        )
        is_row = torch.zeros_like(masks["word_mask"]).masked_scatter(masks["word_mask"], has_target)
        self._count(
            examples, pieces, masks, torch.zeros_like(positions).masked_scatter(is_row, best)
        )

    @functools.cached_property
    def _later_tokens(self) -> Tensor:
        return torch.tensor(sorted(later_tokens(self.tokenizer.backend_tokenizer)))

    def _are_inside_words(self, ids: Tensor) -> Tensor:
        """Where spans keep to whole words, a word's first token decides, as in a pipeline."""
        learned = self.tagged_text
        if not (learned and learned.keeps_spacing and learned.aggregation_strategy == "first"):
            return torch.zeros_like(ids, dtype=torch.bool)
        is_later = torch.isin(ids[:, 1:], self._later_tokens)
        return torch.nn.functional.pad(is_later, (1, 0))

    def _tags(self, best: Tensor, outputs: JsonDict) -> list[list[str]]:
        rows, counts = [], outputs["word_mask"].sum(1).tolist()
        for row, continues, count in zip(best.tolist(), outputs["continues"].tolist(), counts):
            tags: list[str] = []
            for index, follows in zip(row[:count], continues):
                tags.append(self._continued(tags[-1]) if follows else self.labels[index])
            rows.append(tags)
        return rows

    def make_output_human_readable(self, output_dict: JsonDict) -> JsonDict:
        """Adds `tags`, the head's label for each piece."""
        return {**output_dict, "tags": self._tags(output_dict["logits"].argmax(-1), output_dict)}
