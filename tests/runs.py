"""Configs for tiny runs, and the ways to run them."""

import copy
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from allennlp.commands.train import TrainModel, train_model
from allennlp.common import Params, cached_transformers
from allennlp.common.util import prepare_environment
from allennlp.training.callbacks import TrainerCallback

from tests import forking, tiny

ROOT = Path(__file__).parent.parent
ALLENNLP = str(Path(sys.executable).with_name("allennlp"))
PLUGIN = ["--include-package", "allennlp_finetune"]


def changed(config, changes):
    """A copy with dotted keys set; the value ... removes a key."""
    config = copy.deepcopy(config)
    for dotted, value in changes.items():
        *path, last = dotted.split(".")
        owner = config
        for key in path:
            owner = owner.setdefault(key, {})
        if value is ...:
            owner.pop(last, None)
        else:
            owner[last] = copy.deepcopy(value)
    return config


def write_lines(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(Path(name).resolve())


def write_records(name, records):
    return write_lines(name, map(json.dumps, records))


def lm_config(changes=None, family="gpt2", rows=16, **model_settings):
    name = tiny.folder(family, **model_settings)
    config = {
        "dataset_reader": {
            "type": "transformer_lm",
            "model_name": name,
            "max_length": 32,
            "packing": False,
        },
        "train_data_path": write_lines("train.txt", tiny.sentences(rows)),
        "validation_data_path": write_lines("valid.txt", tiny.other_sentences(7, rows)),
        "model": {"type": "transformer_lm", "model_name": name, "label_smoothing": 0.1},
        "data_loader": {"batch_size": 4, "shuffle": False},
        "trainer": {
            "type": "finetune",
            "num_epochs": 2,
            "cuda_device": -1,
            "validation_metric": "-perplexity",
            "optimizer": {"type": "transformer", "base": {"type": "adamw", "lr": 1e-2}},
        },
    }
    return changed(config, changes or {})


def classifier_config(changes=None, family="bert", rows=16, **model_settings):
    def labelled(texts):
        return [{"text": text, "label": str("cat" in text)} for text in texts]

    name = tiny.folder(family, **model_settings)
    transformer = {"type": "pretrained_transformer", "model_name": name}
    config = {
        "dataset_reader": {
            "type": "text_classification_json",
            "tokenizer": transformer,
            "token_indexers": {"tokens": transformer},
        },
        "train_data_path": write_records("train.jsonl", labelled(tiny.sentences(rows))),
        "validation_data_path": write_records("valid.jsonl", labelled(tiny.sentences(7, seed=1))),
        "model": {
            "type": "basic_classifier",
            "text_field_embedder": {"token_embedders": {"tokens": transformer}},
            "seq2vec_encoder": {"type": "cls_pooler", "embedding_dim": 16},
            "namespace": "tags",
        },
        "data_loader": {"batch_size": 4, "shuffle": False},
        "trainer": {
            "num_epochs": 2,
            "cuda_device": -1,
            "optimizer": {"type": "transformer", "base": {"type": "adamw", "lr": 1e-2}},
        },
    }
    return changed(json.loads(json.dumps(config)), changes or {})


def build(config, folder="built"):
    """All that `allennlp train --dry-run` builds."""
    params = Params(copy.deepcopy(config))
    cached_transformers._clear_caches()
    prepare_environment(params)
    return TrainModel.from_params(params, serialization_dir=folder, local_rank=0)


def train(config, folder="run", **options):
    cached_transformers._clear_caches()  # a cached model would not draw its new pooler again
    return train_model(Params(copy.deepcopy(config)), folder, **options)


def shared(config, folder="unbroken"):
    """As `train`, for a run that several tests compare with. Each process trains it once."""
    text = json.dumps(config, sort_keys=True).replace(os.getcwd(), "")
    data = (Path(config[key]).read_text() for key in config if key.endswith("_data_path"))
    key = hashlib.sha256("".join([text, *data]).encode()).hexdigest()
    kept = Path(os.environ["ALLENNLP_CACHE_ROOT"], "runs", key)
    if kept.exists():
        shutil.copytree(kept, folder)
    else:
        train(config, folder)
        shutil.copytree(folder, kept)


def command(*arguments, check=True, fresh=False, has_plugin=True, **options):
    """The `allennlp` command. `fresh` starts the executable, for what depends on all imports."""
    arguments = list(map(str, arguments))
    if fresh:
        result = subprocess.run(
            [ALLENNLP, *arguments], capture_output=True, text=True, timeout=300, **options
        )
    else:
        result = forking.python("-m", "allennlp", *arguments, has_plugin=has_plugin, **options)
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def train_arguments(config, folder):
    Path(f"{folder}.json").write_text(json.dumps(config))
    return ["train", f"{folder}.json", "-s", folder, *PLUGIN]


def train_by_command(config, folder, *flags, **options):
    return command(*train_arguments(config, folder), *flags, **options)


def weights(folder, name="best.th"):
    return torch.load(Path(folder, name), map_location="cpu")


def last_weights(folder):
    epochs = metrics(folder)["epoch"] + 1
    return weights(folder, f"model_state_e{epochs}_b0.th")


def metrics(folder, name="metrics.json"):
    """Without those that measure the machine."""
    values = json.loads(Path(folder, name).read_text())
    noisy = ("memory", "duration", "per_second", "check")
    return {key: value for key, value in values.items() if not any(n in key for n in noisy)}


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max(float((first[key].double() - second[key].double()).abs().max()) for key in first)


def copy_weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def moved(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


class Watch(TrainerCallback):
    """Notes the weights that moved in each epoch and step, and the rates of each step."""

    def __init__(self, trainer):
        self.epochs, self.steps, self.rates = [], [], []
        self._at_epoch = self._at_step = copy_weights(trainer.model)
        trainer._callbacks.append(self)

    def on_batch(self, trainer, *args, is_training, **kwargs):
        if is_training:
            now = copy_weights(trainer.model)
            self.steps.append(moved(self._at_step, now))
            self.rates.append([group["lr"] for group in trainer.optimizer.param_groups])
            self._at_step = now

    def on_epoch(self, trainer, *args, **kwargs):
        self.epochs.append(moved(self._at_epoch, self._at_step))
        self._at_epoch = self._at_step


def watched(config, folder="watched"):
    trainer = build(config, folder).trainer
    watch = Watch(trainer)
    trainer.train()
    return watch
