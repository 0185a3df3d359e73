"""Classifier accuracy on ACL-ARC citation intents: plain fine-tuning against the plugin's recipe.

    python benchmarks/citation_intent.py DATA_DIR [--model NAME] [--recipes ...] [--seeds ...]

DATA_DIR holds train.jsonl, dev.jsonl and test.jsonl with the fields "text" and "label".
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoConfig

RECIPES = ("plain", "gradual")


def config(args: argparse.Namespace, recipe: str, seed: int) -> dict[str, Any]:
    data, model_name = args.data.resolve(), args.model
    shape = AutoConfig.from_pretrained(model_name)
    transformer = {"type": "pretrained_transformer", "model_name": model_name}
    optimizer = {
        "type": "transformer",
        "base": {"type": "adamw", "lr": args.rate, "weight_decay": 0.01},
        "no_decay": True,
    }
    callbacks = []
    if recipe == "gradual":
        # The rates of training_config/classifier.jsonnet.
        optimizer["base"] = {"type": "adamw", "lr": 1e-3, "weight_decay": 0.01}
        optimizer.update(encoder_lr=1e-4, layer_decay=0.8)
        callbacks.append({"type": "gradual_unfreeze", "steps_per_stage": 20})
    return {
        "random_seed": seed,
        "numpy_seed": seed,
        "pytorch_seed": seed,
        "dataset_reader": {
            "type": "text_classification_json",
            "tokenizer": {**transformer, "max_length": 128},
            "token_indexers": {"tokens": transformer},
        },
        "train_data_path": str(data / "train.jsonl"),
        "validation_data_path": str(data / "dev.jsonl"),
        "test_data_path": str(data / "test.jsonl"),
        "evaluate_on_test": True,
        "model": {
            "type": "basic_classifier",
            "text_field_embedder": {"token_embedders": {"tokens": transformer}},
            "seq2vec_encoder": {"type": "cls_pooler", "embedding_dim": shape.hidden_size},
            "dropout": 0.1,
        },
        "data_loader": {"batch_sampler": {"type": "bucket", "batch_size": 16}},
        "trainer": {
            "num_epochs": args.epochs,
            "validation_metric": "+accuracy",
            "grad_norm": 1.0,
            "optimizer": optimizer,
            "learning_rate_scheduler": {"type": "linear_with_warmup", "warmup_steps": 30},
            "checkpointer": None,
            "callbacks": callbacks,
        },
    }


def train(settings: dict[str, Any]) -> tuple[float, float]:
    """Test accuracy, and the processor minutes that the whole command took."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        command = [sys.executable, "-m", "allennlp", "train", "config.json", "-s", "run"]
        before = os.times()
        run = subprocess.run(
            [*command, "--include-package", "allennlp_finetune"],
            cwd=folder,
            capture_output=True,
            text=True,
        )
        if run.returncode:
            sys.exit(run.stderr[-3000:])
        after = os.times()
        metrics = json.loads(Path(folder, "run", "metrics.json").read_text())
    return metrics["test_accuracy"], (sum(after[2:4]) - sum(before[2:4])) / 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--rate", type=float, default=5e-5, help="the rate of the plain recipe")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    results: dict[str, list[tuple[float, float]]] = {recipe: [] for recipe in args.recipes}
    for seed in args.seeds:
        for recipe in args.recipes:
            accuracy, minutes = train(config(args, recipe, seed))
            results[recipe].append((accuracy, minutes))
            print(f"{recipe}, seed {seed}: {accuracy:.1%} in {minutes:.1f} minutes", flush=True)
    for recipe, runs in results.items():
        accuracy = statistics.mean(run[0] for run in runs)
        minutes = statistics.median(run[1] for run in runs)
        print(f"{recipe}: mean accuracy {accuracy:.1%}, median {minutes:.1f} processor minutes")


if __name__ == "__main__":
    main()
