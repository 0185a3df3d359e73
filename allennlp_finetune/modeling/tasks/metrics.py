"""Metrics from counts, so that they are the same for any batch size and worker count.

AllenNLP's own add workers up at every call, keep no confusions, and score a long sentence's
windows apart.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Collection, Iterable, Mapping, Optional, Sequence

import torch
from allennlp.common.util import JsonDict, is_distributed
from allennlp.training.metrics import Metric

from allennlp_finetune.modeling.tasks.example import Example
from allennlp_finetune.modeling.tasks.spans import Scheme

MISTAKES_KEPT = 8
_CONFUSIONS_KEPT = 10
_TEXT_KEPT = 400

#: How bad it is (negated), the place, the text, the labels and the prediction.
Mistake = tuple[float, str, str, str, str]
#: The place and, for each piece, the word that it starts, its tag and the predicted one.
Window = tuple[str, list[Optional[str]], list[str], list[str]]
#: By file, record, window and count of windows.
Windows = dict[tuple[str, int, int, int], Window]


@dataclass(frozen=True)
class Details:
    """For the report. As a class it stays out of checkpoints, which take a metric's plain data."""

    content: JsonDict


class Tally:
    """A view of a metric's plain state: counts by key, the worst mistakes, and waiting windows."""

    def __init__(self, state: JsonDict) -> None:
        self.counts: Counter[tuple[str, ...]] = state.setdefault("counts", Counter())
        self.mistakes: list[Mistake] = state.setdefault("mistakes", [])
        self.windows: Windows = state.setdefault("windows", {})

    def compare(self, gold: Iterable[str], found: Iterable[str], right: Iterable[str]) -> None:
        for kind, labels in (("gold", gold), ("found", found), ("right", right)):
            self.counts.update((kind, label) for label in labels)

    def add_mistake(self, size: float, place: str, *texts: str) -> None:
        # Rounded, since the batch that a row is in changes its last digits.
        text, gold, found = (one[:_TEXT_KEPT] for one in texts)
        self.mistakes.append((-round(size, 3), place, text, gold, found))
        self.mistakes.sort()
        del self.mistakes[MISTAKES_KEPT:]

    def of_kind(self, kind: str) -> dict[str, float]:
        return {key[1]: count for key, count in self.counts.items() if key[0] == kind}

    def ratio(self, part: str, whole: str) -> float:
        return self.counts[part,] / max(1, self.counts[whole,])


def _scores(right: float, gold: float, found: float) -> dict[str, float]:
    return {
        "precision": right / max(1, found),
        "recall": right / max(1, gold),
        "f1": 2 * right / max(1, gold + found),
    }


def _by_label(tally: Tally, always: Collection[str] = ()) -> dict[str, dict[str, float]]:
    right, gold, found = map(tally.of_kind, ("right", "gold", "found"))
    return {
        label: {
            **_scores(right.get(label, 0), gold.get(label, 0), found.get(label, 0)),
            "support": gold.get(label, 0),
        }
        for label in sorted({*gold, *found, *always})
    }


def _micro(tally: Tally) -> dict[str, float]:
    return _scores(*(sum(tally.of_kind(kind).values()) for kind in ("right", "gold", "found")))


class TaskMetrics(Metric):
    """Workers are added up only on reset, when all of them ask."""

    signs: Mapping[str, int]
    default: str

    def __init__(self) -> None:
        #: Of the data before the latest reset.
        self.details = Details({})
        self.reset()

    def reset(self) -> None:
        self._of_this_worker: JsonDict = {}
        #: From batches that were scored outside the process group, the same on every worker.
        self._of_all_workers: JsonDict = {}
        for state in (self._of_this_worker, self._of_all_workers):
            Tally(state)

    @property
    def _tally(self) -> Tally:
        return Tally(self._of_this_worker if is_distributed() else self._of_all_workers)

    def _finish(self, tally: Tally) -> None:
        """Count what was still waiting for another worker's rows."""

    def _metrics(self, tally: Tally) -> dict[str, float]:
        raise NotImplementedError

    def get_metric(self, reset: bool = False) -> dict[str, float]:
        states = [self._of_this_worker]
        if reset and is_distributed():
            states = [{}] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(states, self._of_this_worker)
        total = Tally({})
        for part in map(Tally, [*states, self._of_all_workers]):
            total.counts.update(part.counts)
            if reset:
                total.mistakes += part.mistakes
                total.windows.update(part.windows)
        if reset:
            self._finish(total)
            self.details = Details(self._describe(total))
            self.reset()
        return self._metrics(total)

    def _describe(self, tally: Tally) -> JsonDict:
        pairs = [key for key in tally.counts if key[0] == "confused"]
        pairs.sort(key=lambda key: (-tally.counts[key], key))
        names = ("place", "text", "label", "prediction")
        return {
            "labels": _by_label(tally),
            "confusions": [
                {"label": key[1], "prediction": key[2], "count": tally.counts[key]}
                for key in pairs[:_CONFUSIONS_KEPT]
            ],
            "mistakes": [dict(zip(names, m[1:])) for m in sorted(tally.mistakes)[:MISTAKES_KEPT]],
        }


class LabelMetrics(TaskMetrics):
    """As scikit-learn's. With one label a row, the macro mean is over the labels that occur."""

    def __init__(self, labels: Sequence[str], is_multi: bool) -> None:
        super().__init__()
        self._always = tuple(labels) if is_multi else ()
        self.signs = dict.fromkeys(["accuracy", "macro_f1"] + ["micro_f1"] * is_multi, 1)
        self.default = "micro_f1" if is_multi else "accuracy"

    def __call__(
        self, example: Example, found: Sequence[str], confidence: float, keeps_details: bool
    ) -> None:
        tally, gold = self._tally, example.labels or ()
        missed, extra = set(gold) - set(found), set(found) - set(gold)
        tally.compare(gold, found, set(gold) - missed)
        tally.counts.update({("rows",): 1, ("rows_right",): int(not (missed or extra))})
        if keeps_details and (missed or extra):
            tally.counts.update(("confused", one, other) for one in missed for other in extra)
            texts = " | ".join(example.inputs), ", ".join(gold), ", ".join(found)
            tally.add_mistake(confidence, example.place, *texts)

    def _metrics(self, tally: Tally) -> dict[str, float]:
        scores = [one["f1"] for one in _by_label(tally, self._always).values()]
        metrics = {
            "accuracy": tally.ratio("rows_right", "rows"),
            "macro_f1": sum(scores) / max(1, len(scores)),
            "micro_f1": _micro(tally)["f1"],
        }
        return {name: metrics[name] for name in self.signs}


class NumberMetrics(TaskMetrics):
    signs, default = {"mse": -1, "pearson": 1}, "mse"

    def __call__(self, example: Example, gold: float, found: float, keeps_details: bool) -> None:
        tally, x, y = self._tally, gold, found
        sums = {"n": 1, "x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y, "dd": (x - y) ** 2}
        tally.counts.update({(name,): value for name, value in sums.items()})  # type: ignore[misc]
        if keeps_details:
            texts = " | ".join(example.inputs), f"{gold:g}", f"{found:.4g}"
            tally.add_mistake(abs(x - y), example.place, *texts)

    def _metrics(self, tally: Tally) -> dict[str, float]:
        n, x, y, xx, yy, xy = (tally.counts[name,] for name in ("n", "x", "y", "xx", "yy", "xy"))
        spreads = n * xx - x * x, n * yy - y * y
        # What is left of a constant's spread is rounding.
        varies = spreads[0] > 1e-12 * n * xx and spreads[1] > 1e-12 * n * yy
        pearson = (n * xy - x * y) / math.sqrt(spreads[0] * spreads[1]) if varies else 0.0
        return {"mse": tally.ratio("dd", "n"), "pearson": pearson}


class TagMetrics(TaskMetrics):
    """As seqeval's. A sentence is scored once all of its windows are in."""

    def __init__(self, scheme: Scheme) -> None:
        super().__init__()
        self._scheme = scheme
        of_spans = ["f1", "precision", "recall"] * scheme.marks_spans
        self.signs = dict.fromkeys([*of_spans, "accuracy"], 1)
        self.default = next(iter(self.signs))

    def __call__(
        self, example: Example, words: list[Optional[str]], gold: list[str], found: list[str]
    ) -> None:
        """Spans are compared piece by piece, so one that ends inside a word is wrong."""
        tally, sentence = self._tally, (example.file, example.record)
        window = example.place, words, gold, found
        tally.windows[(*sentence, example.window, example.windows)] = window
        keys = ((*sentence, number, example.windows) for number in range(example.windows)[::-1])
        if all(key in tally.windows for key in keys):
            self._score(tally, [(*sentence, n, example.windows) for n in range(example.windows)])

    def _finish(self, tally: Tally) -> None:
        """`max_instances` may have cut a sentence, so each run of windows counts as one."""
        runs: list[list[tuple[str, int, int, int]]] = []
        for key in sorted(tally.windows):
            if not runs or runs[-1][-1][:3] != (*key[:2], key[2] - 1):
                runs.append([])
            runs[-1].append(key)
        for keys in runs:
            self._score(tally, keys)

    def _score(self, tally: Tally, keys: list[tuple[str, int, int, int]]) -> None:
        windows = [tally.windows.pop(key) for key in keys]
        starts = [word for one in windows for word in one[1]]
        gold, found = [t for one in windows for t in one[2]], [t for one in windows for t in one[3]]
        found = [tag if own else "" for own, tag in zip(gold, found)]  # no tag, so no score
        if self._scheme.marks_spans:
            spans = set(self._scheme.spans(gold)), set(self._scheme.spans(found))
            tally.compare(*([span.type for span in one] for one in (*spans, spans[0] & spans[1])))
        scored = [index for index, word in enumerate(starts) if word is not None and gold[index]]
        words = [str(starts[index]) for index in scored]
        gold, found = ([tags[index] for index in scored] for tags in (gold, found))
        wrong = [index for index in range(len(gold)) if gold[index] != found[index]]
        tally.counts.update({("words",): len(gold), ("words_right",): len(gold) - len(wrong)})
        if not self._scheme.marks_spans:
            tally.compare(gold, found, (one for one, other in zip(gold, found) if one == other))
        if wrong:
            tally.counts.update(("confused", gold[index], found[index]) for index in wrong)
            tagged = (" ".join(f"{words[i]}/{tags[i]}" for i in wrong) for tags in (gold, found))
            text = " ".join(words[max(0, wrong[0] - 30) :][:_TEXT_KEPT])
            tally.add_mistake(len(wrong), windows[0][0], text, *tagged)

    def _metrics(self, tally: Tally) -> dict[str, float]:
        metrics = {**_micro(tally), "accuracy": tally.ratio("words_right", "words")}
        return {name: metrics[name] for name in self.signs}
