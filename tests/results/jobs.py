"""Small jobs on files, as a user would set them up."""

import csv
import json
import re
from pathlib import Path

import torch
from allennlp.predictors import Predictor

from tests import runs, tiny

EXPORT = {"trainer.callbacks": ["export_transformer"]}
# A narrower BERT takes hundreds of steps to find a word.
_WIDE = {"bert": {"hidden_size": 32}}


def table(rows, name="a.csv", header=("text", "label")):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return name


def texts(count):
    """All different."""
    words = tiny.WORDS[:12]
    return [" ".join(words[n // 12**place % 12] for place in range(3)) for n in range(count)]


def config(kind, path, changes=None, model="bert", epochs=1, rate=1e-2):
    """`model` is a family or a folder."""
    name = model if Path(model).is_dir() else tiny.folder(model, layers=1, **_WIDE.get(model, {}))
    keys = {"type": f"transformer_{kind}", "model_name": name}
    result = {
        "dataset_reader": {**keys, "cache_directory": False},
        "train_data_path": f"{path}#train",
        "validation_data_path": f"{path}#validation",
        "model": dict(keys),
        "data_loader": {"batch_size": 16},
        "trainer": {
            "type": "finetune",
            "num_epochs": epochs,
            "cuda_device": -1,
            "checkpointer": None,
            "optimizer": {"type": "adamw", "lr": rate},
        },
    }
    return runs.changed(result, changes or {})


def on_itself(path):
    """For a test of what a model has learned by heart."""
    paths = dict.fromkeys(["train_data_path", "validation_data_path"], path)
    return {**paths, "dataset_reader.allow_overlap": True}


def best(settings, metric):
    return runs.build(settings).run()[f"best_validation_{metric}"]


def predictor(folder="run"):
    return Predictor.from_path(f"{folder}/model.tar.gz", import_plugins=False)


def card(folder="run/transformer"):
    """What the example on the model card defines, once it has run as it is written."""
    text = Path(folder, "README.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)\n```", text, re.DOTALL)
    exec(code, names := {})
    return names


def check(folder="run"):
    return json.loads(Path(folder, "metrics.json").read_text())["check"]


def saved(model, tokenizer, folder="base"):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def fresh(auto, family, tokenizer, **fields):
    """A checkpoint of one block, sized for a tokenizer."""
    torch.manual_seed(0)
    settings = tiny.config(family, 1, vocab_size=len(tokenizer), **fields)
    return saved(auto.from_config(settings), tokenizer)
