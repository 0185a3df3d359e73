"""A tagger's reported F1 on WNUT-17, beside what the predictor and `pipeline` give for raw text.

The text is typed with no space before punctuation, by a rule that is not the reader's own.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from typing import Callable, Sequence

import transformers
from allennlp.commands import evaluate, train
from allennlp.common import Params
from allennlp.common.util import JsonDict
from allennlp.predictors import Predictor
from seqeval.metrics.sequence_labeling import get_entities

import allennlp_finetune  # noqa: F401
from benchmarks.tasks import MODEL, TASKS, Example, seed_keys

TASK = TASKS["wnut17"]
Entities = set[tuple[str, int, int]]


def as_text(sentences: Sequence[Example], between: str = " ") -> tuple[str, Entities]:
    text, entities = "", set()
    for words, tags in sentences:
        text += between * bool(text)
        places: list[tuple[int, int]] = []
        for word in words:
            text += " " * bool(places and not re.fullmatch(r"[.,!?;:)]+", word))
            places.append((len(text), len(text) + len(word)))
            text += word
        entities |= {(kind, places[a][0], places[b][1]) for kind, a, b in get_entities(list(tags))}
    return text, entities


def f1(texts: Sequence[tuple[str, Entities]], find: Callable[[str], Entities]) -> float:
    pairs = [(gold, find(text)) for text, gold in texts]
    return 2 * sum(len(a & b) for a, b in pairs) / sum(len(a) + len(b) for a, b in pairs)


def scores(run: Path, data: Path, split: str) -> dict[str, float]:
    predictor = Predictor.from_path(run / "model.tar.gz")
    pipe = transformers.pipeline("token-classification", str(run / "transformer"))
    learned = (pipe.model.config.task_specific_params or {}).get("token-classification", {})
    strategy = learned.get("aggregation_strategy", "first")

    def by_predictor(text: str) -> Entities:
        return {(e["type"], e["start"], e["end"]) for e in predictor.predict(text)["entities"]}

    def by_pipeline(text: str) -> Entities:
        found = pipe(text, aggregation_strategy=strategy)
        return {(e["entity_group"], e["start"], e["end"]) for e in found}

    sentences = TASK.examples(data, split)
    alone = [as_text([one]) for one in sentences]
    documents = [as_text(sentences[n : n + 60], "\n") for n in range(0, len(sentences), 60)]
    stopped = [one for one in sentences if one[0][-1] in ".!?"]
    in_a_line = [as_text(stopped[n : n + 60]) for n in range(0, len(stopped), 60)]
    return {
        "reported": evaluate.evaluate_from_archive(run, str(TASK.path(data, split)))["f1"],
        "predictor": f1(alone, by_predictor),
        "pipeline": f1(alone, by_pipeline),
        "60 lines": f1(documents, by_predictor),
        "with a full stop": f1([as_text([one]) for one in stopped], by_predictor),
        "60 of those in a line": f1(in_a_line, by_predictor),
    }


def measure(args: argparse.Namespace, run: Path) -> JsonDict:
    overrides = {
        **seed_keys(args.seed),
        **dict.fromkeys(["dataset_reader.model_name", "model.model_name"], args.model),
        "train_data_path": str(TASK.path(args.data, "train")),
        "validation_data_path": str(TASK.path(args.data, "dev")),
        **json.loads(args.overrides),
    }
    if not (run / "model.tar.gz").exists():
        train.train_model(Params.from_file(TASK.config, overrides), run, recover=run.exists())
    return {split: scores(run, args.data, split) for split in args.splits}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds wnut17/")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--overrides", default="{}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--splits", nargs="+", default=["test"], choices=["dev", "test"])
    parser.add_argument("--run", type=Path, help="a folder to keep the run in, or to go on from")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(args, args.run or Path(folder, "run"))))


if __name__ == "__main__":
    main()
