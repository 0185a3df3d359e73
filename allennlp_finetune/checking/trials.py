"""For each kind of model, how a validation record is put to it as a user would, and scored."""

import statistics
from collections import Counter
from typing import Callable, NamedTuple, Optional, Sequence

import torch
from allennlp.common.util import JsonDict
from allennlp.data import Batch, Instance
from allennlp.models import Archive
from allennlp.predictors import Predictor

from allennlp_finetune.data.labelled.spacing import typed
from allennlp_finetune.modeling.generation_config import USUAL_LENGTH
from allennlp_finetune.modeling.tasks.example import Example

_TEXT_CHARACTERS = 300


class Ratio(NamedTuple):
    """A record's part in a score, which is the sum of the first over the sum of the second."""

    part: float
    whole: float


def score_of(ratios: Sequence[Ratio]) -> float:
    return sum(one.part for one in ratios) / (sum(one.whole for one in ratios) or 1)


class Trial:
    """`card` has what the example on the export's model card defines."""

    metric: str
    #: A difference in the metric that is more than rounding.
    tolerance = 0.02
    most_records = 200

    def __init__(self, archive: Archive, card: Optional[JsonDict]) -> None:
        self.model, self.card = archive.model, card
        self.reader = archive.validation_dataset_reader or archive.dataset_reader
        self.predictor = Predictor.from_archive(archive)

    def sample(self, records: list[JsonDict]) -> list[JsonDict]:
        """Those that can be tried, in the order to try them."""
        return records

    def _run(self, instances: Sequence[Instance]) -> None:
        for instance in instances:
            self.model(**Batch([instance]).as_tensor_dict())

    def validate(self, fields: JsonDict, number: int) -> None:
        """Add a record to the model's metrics, as validation does."""
        self._run(self.reader.instances_of(fields, number))

    def validated(self) -> Optional[float]:
        return self.model.get_metrics(reset=True)[self.metric]

    def by_predictor(self, fields: JsonDict) -> Ratio:
        raise NotImplementedError

    def by_export(self, fields: JsonDict, predict: Callable[..., object]) -> Ratio:
        raise NotImplementedError

    def constant_guess(self, records: Sequence[JsonDict]) -> Optional[tuple[object, float]]:
        """The best answer that ignores the input, and its score."""
        return None


class LabelledTrial(Trial):
    #: The field of a record that has its labels.
    field: str

    def __init__(self, archive: Archive, card: Optional[JsonDict]) -> None:
        super().__init__(archive, card)
        self.metric = self.model.default_validation_metric[1:]

    def _gold(self, fields: JsonDict) -> list[str]:
        labels, is_exact = tuple(fields[self.field]), self.reader.exact_labels
        return self.model.labels_of(Example((), labels, has_exact_labels=is_exact))


class ClassifierTrial(LabelledTrial):
    field = "labels"

    def _ratio(self, fields: JsonDict, answer: object) -> Ratio:
        gold = self._gold(fields)
        if isinstance(answer, float):
            return Ratio((answer - float(gold[0])) ** 2, 1)
        if isinstance(answer, list):
            return Ratio(2 * len(set(gold).intersection(answer)), len(gold) + len(answer))
        return Ratio(gold == [answer], 1)

    def by_predictor(self, fields: JsonDict) -> Ratio:
        request = dict(zip(("text", "text_pair"), fields["texts"]))
        return self._ratio(fields, self.predictor.predict_json(request)["label"])

    def by_export(self, fields: JsonDict, predict: Callable[..., object]) -> Ratio:
        return self._ratio(fields, predict(*fields["texts"]))

    def constant_guess(self, records: Sequence[JsonDict]) -> Optional[tuple[object, float]]:
        labels = [label for fields in records for label in self._gold(fields)]
        guess: object
        if self.model.problem == "regression":
            guess = statistics.fmean(map(float, labels))
        elif self.model.problem == "single_label":
            guess = statistics.mode(labels)
        else:
            commonest, right, scores = Counter(labels).most_common(), 0, [0.0]
            for size, (_, count) in enumerate(commonest, 1):
                right += count
                scores.append(2 * right / (len(labels) + size * len(records)))
            guess = [label for label, _ in commonest[: scores.index(max(scores))]]
        return guess, score_of([self._ratio(fields, guess) for fields in records])


class TaggerTrial(LabelledTrial):
    """Its text has no space before punctuation, and entities count by their characters."""

    field = "tags"

    def _ratio(self, fields: JsonDict, found: Sequence[tuple[str, int, int]]) -> Ratio:
        places, tags, scheme = typed(fields["tokens"])[1], self._gold(fields), self.model.scheme
        if scheme.marks_spans:
            gold = {(kind, places[a][0], places[b - 1][1]) for kind, a, b in scheme.spans(tags)}
            return Ratio(2 * len(gold.intersection(found)), len(gold) + len(found))
        tag_at = {place: tag for tag, start, stop in found for place in range(start, stop)}
        hits = [tag == tag_at.get(start, "O") for tag, (start, _) in zip(tags, places) if tag]
        return Ratio(sum(hits), len(hits))

    def by_predictor(self, fields: JsonDict) -> Ratio:
        text = typed(fields["tokens"])[0]
        result = self.predictor.predict_json({"text": text})
        found = [(one["type"], one["start"], one["end"]) for one in result["entities"]]
        stop = 0
        for word, tag in (
            () if self.model.scheme.marks_spans else zip(result["words"], result["tags"])
        ):
            stop = text.index(word, stop) + len(word)
            found.append((tag, stop - len(word), stop))
        return self._ratio(fields, found)

    def by_export(self, fields: JsonDict, predict: Callable[..., object]) -> Ratio:
        entities: list[JsonDict] = predict(typed(fields["tokens"])[0])  # type: ignore[assignment]
        return self._ratio(fields, [(one["type"], one["start"], one["end"]) for one in entities])

    def constant_guess(self, records: Sequence[JsonDict]) -> Optional[tuple[object, float]]:
        if self.model.scheme.marks_spans:
            return "O", 0.0
        tags = [tag for fields in records for tag in self._gold(fields) if tag]
        tag, count = Counter(tags).most_common(1)[0]
        return tag, count / len(tags)


class AnswerTrial(Trial):
    """Validation asks for each token after the right ones. A model that has all must write them."""

    metric, tolerance, most_records = "exact_match", 0.25, 16

    def __init__(self, archive: Archive, card: Optional[JsonDict]) -> None:
        super().__init__(archive, card)
        self._foreseen: list[bool] = []
        self._written = ""
        #: For each prompt, whether the export wrote what the predictor did.
        self.agreements: list[bool] = []

    def _answer(self, fields: JsonDict) -> str:
        return (self.reader.kind_of(fields).answer(fields) or "").strip()

    def _question(self, fields: JsonDict) -> JsonDict:
        return self.reader.kind_of(fields).question(fields)

    def _fits(self, fields: JsonDict) -> bool:
        if self.reader.kind_of(fields).answer(fields) is None:
            return False
        try:
            self.reader.instances_of(fields)
            # A template over a field named "prompt" would be applied to the finished prompt again.
            again = self.predictor._dataset_reader.request_fields(self._question(fields))
        except ValueError:  # it is too long, and validation has cut it
            return False
        return again.get("prompt") == fields.get("prompt")

    def sample(self, records: list[JsonDict]) -> list[JsonDict]:
        """Very long answers come last, since one could take all the time."""
        fitting = filter(self._fits, records)
        return sorted(fitting, key=lambda fields: max(len(self._answer(fields)), _TEXT_CHARACTERS))

    def _limit(self, fields: JsonDict) -> dict[str, int]:
        """A little more than the answer needs, unless the model's own limit is lower."""
        settings = getattr(self.model.transformer, "generation_config", None)
        most = len(self.model.tokenizer.encode(self._answer(fields))) + 8
        own = getattr(settings, "max_new_tokens", None) or min(most, USUAL_LENGTH)
        if not self.model.training_objective.has_encoder and self.model.position_limit:
            room = self.model.position_limit - len(self.reader.prompt_ids(self._question(fields)))
            most = min(most, room)
        return {"max_new_tokens": most} if most < own else {}

    def validate(self, fields: JsonDict, number: int) -> None:
        if "messages" in fields:  # only the last reply is asked for
            *earlier, last = fields["messages"]
            fields = {**fields, "messages": [*({**one, "weight": 0} for one in earlier), last]}
        self._run(self.reader.instances_of(fields))
        self._foreseen.append(self.model.get_metrics(reset=True)["accuracy"] == 1)

    def validated(self) -> Optional[float]:
        return statistics.fmean(self._foreseen)

    def by_predictor(self, fields: JsonDict) -> Ratio:
        request = {**self._question(fields), **self._limit(fields)}
        torch.manual_seed(0)  # for a model that samples
        self._written = self.predictor.predict_json(request)["completion"].strip()
        return Ratio(self._written == self._answer(fields), 1)

    def by_export(self, fields: JsonDict, predict: Callable[..., object]) -> Ratio:
        question = self._question(fields)
        asked = (
            [question["messages"], question["tools"]]
            if "messages" in question
            else [question["prompt"]]
        )
        torch.manual_seed(0)
        written = str(predict(*asked, **self._limit(fields))).strip()
        self.agreements.append(written == self._written)
        return Ratio(written == self._answer(fields), 1)


class TextTrial(Trial):
    """The start of each document. Validation packs documents, so only the two routes compare."""

    metric, most_records = "nll", 16

    def sample(self, records: list[JsonDict]) -> list[JsonDict]:
        texts = (one["text"] for one in records[: self.most_records])
        starts = (text if isinstance(text, str) else next(iter(text)) for text in texts)
        most = min(_TEXT_CHARACTERS, self.reader.max_length // 2)
        return [{"text": text[:most].strip()} for text in starts if text[:most].split()]

    def validate(self, fields: JsonDict, number: int) -> None:
        return None

    def validated(self) -> Optional[float]:
        return None

    def by_predictor(self, fields: JsonDict) -> Ratio:
        own = self.predictor.predict_json(fields)["log_probs"][:-1]  # less the end token
        return Ratio(-sum(own), len(own))

    def by_export(self, fields: JsonDict, predict: Callable[..., object]) -> Ratio:
        assert self.card is not None
        ids = self.card["tokenizer"](fields["text"], return_tensors="pt")["input_ids"]
        logits = self.card["model"](input_ids=ids).logits[0, :-1].float()
        return Ratio(
            float(torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="sum")),
            len(logits),
        )


class MaskTrial(TextTrial):
    """The middle word of each text is hidden."""

    metric, tolerance = "accuracy", 0.25

    def _masked(self, fields: JsonDict) -> tuple[str, str]:
        mask = self.model.tokenizer.mask_token
        words = fields["text"].replace(mask, "mask").split()
        hidden, words[len(words) // 2] = words[len(words) // 2], mask
        return " ".join(words), hidden.casefold()

    def by_predictor(self, fields: JsonDict) -> Ratio:
        text, hidden = self._masked(fields)
        best = self.predictor.predict_json({"text": text})["masks"][0][0]
        return Ratio(best["token"].casefold() == hidden, 1)

    def by_export(self, fields: JsonDict, predict: Callable[..., object]) -> Ratio:
        text, hidden = self._masked(fields)
        return Ratio(str(predict(text)).casefold() == hidden, 1)
