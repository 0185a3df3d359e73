"""Tiny labelled data, and configs for it."""

from allennlp.data import Batch, Vocabulary

import allennlp_finetune as plugin
from tests import runs, tiny

TAGS = {"cat": "B-PET", "dog": "I-PET", "bird": "B-PET", "hill": "B-PLACE", "tree": "I-PLACE"}
READERS = {
    "classifier": plugin.TransformerClassifierReader,
    "tagger": plugin.TransformerTaggerReader,
}
MODELS = {"classifier": plugin.TransformerClassifier, "tagger": plugin.TransformerTagger}


def records(task, count, seed=0, trained=0):
    """`task` is a problem of the classifier, "pairs" or "tagger"."""
    for text in tiny.other_sentences(count, trained, seed, shortest=2):
        words = text.split()
        if task == "tagger":
            yield {"tokens": words, "tags": [TAGS.get(word, "O") for word in words]}
            continue
        label = {
            "multi_label": [word for word in words if word in ("cat", "mat", "red")],
            "regression": len(words) / 4,
        }.get(task, "pet" if "cat" in words else "place" if "hill" in words else "other")
        yield {"text": text, "label": label, **({"more": words[0]} if task == "pairs" else {})}


def kind_of(task):
    return "tagger" if task == "tagger" else "classifier"


def config(task="single_label", changes=None, family="bert", rows=24, **settings):
    keys = {"type": f"transformer_{kind_of(task)}", "model_name": tiny.folder(family, **settings)}
    result = {
        "dataset_reader": {**keys, **({"text_pair_key": "more"} if task == "pairs" else {})},
        "train_data_path": runs.write_records("train.jsonl", records(task, rows)),
        "validation_data_path": runs.write_records("valid.jsonl", records(task, 11, 1, rows)),
        "model": {**keys, **({"problem": task} if task == "regression" else {})},
        "data_loader": {"batch_size": 4, "shuffle": False},
        "trainer": {
            "type": "finetune",
            "num_epochs": 2,
            "cuda_device": -1,
            "optimizer": {"type": "transformer", "base": {"type": "adamw", "lr": 1e-2}},
        },
    }
    return runs.changed(result, changes or {})


def reader(kind, family="bert", **keys):
    return READERS[kind](tiny.folder(family), **{"cache_directory": False, **keys})


def examples(kind, path, **keys):
    found = (instance["examples"].example for instance in reader(kind, **keys).read(path))
    return [(list(example.inputs), list(example.labels)) for example in found]


def model_and_batch(task, family="bert", **keys):
    settings = config(task, family=family)
    pair = {"text_pair_key": "more"} if task == "pairs" else {}
    instances = list(reader(kind_of(task), family, **pair).read(settings["train_data_path"]))
    keys = {**settings["model"], **keys}
    del keys["type"]
    model = MODELS[kind_of(task)](Vocabulary.from_instances(instances), **keys)
    return model, Batch(instances[:12]).as_tensor_dict()
