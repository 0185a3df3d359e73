"""Accuracy on ACL-ARC's citation intents: plain fine-tuning against the shipped configs.

`plain` is AllenNLP's own trainer on every weight of its stock classifier. The other recipes are the
configs of those names. Time is the processor time of the whole command, on one thread.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from allennlp.common import Params
from allennlp.common.util import JsonDict

from benchmarks.tasks import TASKS, on_one_thread, seed_keys

RECIPES = ("plain", "classifier", "text_classifier")
_CONFIGS = Path(__file__).parent.parent / "training_config"


def _plain_trainer(rate: float, epochs: int) -> JsonDict:
    base = {"type": "adamw", "lr": rate, "weight_decay": 0.01}
    return {
        "num_epochs": epochs,
        "validation_metric": "+accuracy",
        "grad_norm": 1.0,
        "optimizer": {"type": "transformer", "base": base, "no_decay": True},
        "learning_rate_scheduler": {"type": "linear_with_warmup", "warmup_steps": 30},
        "checkpointer": None,
    }


def config(args: argparse.Namespace, recipe: str, seed: int) -> JsonDict:
    name = "classifier" if recipe == "plain" else recipe
    settings = Params.from_file(_CONFIGS / f"{name}.jsonnet").as_dict(quiet=True)
    if recipe == "plain":
        settings["trainer"] = _plain_trainer(args.rate, args.epochs)
    if name == "classifier":
        embedder = settings["model"]["text_field_embedder"]["token_embedders"]["tokens"]
        reader = settings["dataset_reader"]["reader"]
        parts = [embedder, reader["tokenizer"], reader["token_indexers"]["tokens"]]
    else:
        parts = [settings["model"], settings["dataset_reader"]]
        settings["dataset_reader"]["cache_directory"] = False
    for part in parts:
        part["model_name"] = args.model
    for key, split in {"train": "train", "validation": "dev", "test": "test"}.items():
        settings[f"{key}_data_path"] = str(TASKS["acl_arc"].path(args.data.resolve(), split))
    return {**settings, **seed_keys(seed), "evaluate_on_test": True}


def train(settings: JsonDict) -> tuple[float, float, float]:
    """Dev and test accuracy, and the processor minutes that the whole command took."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        command = [sys.executable, "-m", "allennlp", "train", "config.json", "-s", "run"]
        before = os.times()
        run = subprocess.run(
            [*command, "--include-package", "allennlp_finetune"],
            cwd=folder,
            env=on_one_thread(),
            capture_output=True,
            text=True,
        )
        if run.returncode:
            sys.exit(run.stderr[-3000:])
        after = os.times()
        metrics = json.loads(Path(folder, "run", "metrics.json").read_text())
    minutes = (sum(after[2:4]) - sum(before[2:4])) / 60
    return metrics["best_validation_accuracy"], metrics["test_accuracy"], minutes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds acl_arc")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="768 wide")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--rate", type=float, default=5e-5, help="of the plain recipe")
    parser.add_argument("--epochs", type=int, default=2, help="of the plain recipe")
    args = parser.parse_args()
    results: dict[str, list[tuple[float, float]]] = {recipe: [] for recipe in args.recipes}
    for seed in args.seeds:
        for recipe in args.recipes:
            dev, test, minutes = train(config(args, recipe, seed))
            results[recipe].append((test, minutes))
            scores = f"dev {dev:.1%}, test {test:.1%}"
            print(f"{recipe}, seed {seed}: {scores} in {minutes:.1f} minutes", flush=True)
    for recipe, runs in results.items():
        accuracy = statistics.mean(run[0] for run in runs)
        minutes = statistics.median(run[1] for run in runs)
        print(f"{recipe}: mean accuracy {accuracy:.1%}, median {minutes:.1f} processor minutes")


if __name__ == "__main__":
    main()
