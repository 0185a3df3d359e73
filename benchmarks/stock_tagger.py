"""Span F1 on WNUT-17 of `tagger_adapted.jsonnet`, which trains AllenNLP's stock tagger.

It prints its scores as JSON. Time is the processor time of the run, with its test.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import transformers
from allennlp.commands import train
from allennlp.common import Params
from allennlp.common.util import JsonDict

import allennlp_finetune  # noqa: F401
from benchmarks.tasks import MODEL, TASKS, seed_keys

_CONFIG = Path(__file__).parent.parent / "training_config" / "tagger_adapted.jsonnet"


def _tagged_file(data: Path, split: str, folder: Path) -> str:
    sentences = TASKS["wnut17"].examples(data, split)
    lines = (" ".join(map("###".join, zip(words, tags))) for words, tags in sentences)
    (folder / split).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return str(folder / split)


def _overrides(args: argparse.Namespace, folder: Path) -> JsonDict:
    return {
        **seed_keys(args.seed),
        "dataset_reader.reader.token_indexers.tokens.model_name": args.model,
        "model.text_field_embedder.token_embedders.tokens.model_name": args.model,
        "model.encoder.input_dim": transformers.AutoConfig.from_pretrained(args.model).hidden_size,
        # These only add the metric. The best epoch is still chosen by accuracy.
        "model.calculate_span_f1": True,
        "model.label_encoding": "BIO",
        "train_data_path": _tagged_file(args.data, "train", folder),
        "validation_data_path": _tagged_file(args.data, "dev", folder),
        "test_data_path": _tagged_file(args.data, "test", folder),
        "evaluate_on_test": True,
    }


def measure(args: argparse.Namespace, folder: Path) -> dict[str, float]:
    params = Params.from_file(_CONFIG, _overrides(args, folder))
    started = time.process_time()
    train.train_model(params, folder / "run")
    seconds = time.process_time() - started
    metrics = json.loads((folder / "run" / "metrics.json").read_text())
    dev, test = (metrics[f"{name}_f1-measure-overall"] for name in ("best_validation", "test"))
    return {"dev": dev, "test": test, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds wnut17")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=1)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(parser.parse_args(), Path(folder))))


if __name__ == "__main__":
    main()
