"""Records tests/fixtures/released_runs: `python -m tests.released_runs FOLDER`, on release 57c1cdd.

Each run keeps a checkpoint from inside its second epoch, and the weights that it ended with. They
use SGD, since Adam turns another processor's rounding into visible differences.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from tests import conftest, runs, tiny  # noqa: F401  (conftest sets the environment)

POINT = "e1_b2"
COMMON = {
    "data_loader": {"batch_size": 2, "shuffle": True},
    "trainer.type": "finetune",
    "trainer.num_epochs": 3,
    "trainer.num_gradient_accumulation_steps": 2,
    "trainer.grad_norm": 1.0,
    "trainer.optimizer.base": {"type": "sgd", "lr": 0.1, "momentum": 0.5},
    "trainer.optimizer.layer_decay": 0.8,
    "trainer.learning_rate_scheduler": {"type": "cosine_annealing", "warmup_steps": 2},
    "trainer.checkpointer": {"save_every_num_batches": 2, "keep_most_recent_by_count": None},
    "trainer.callbacks": [{"type": "gradual_unfreeze", "steps_per_stage": 3}],
}
KINDS = {
    "causal": ("gpt2", {"trainer.moving_average": {}, "data_loader.max_instances_in_memory": 6}),
    "masked": (
        "bert",
        {"data_loader": {"batch_sampler": {"type": "max_tokens_sampler", "max_tokens": 24}}},
    ),
    "lora": ("gpt2", {"model.lora": {"r": 2, "lora_dropout": 0.1}, "trainer.validate_first": True}),
    "classifier": ("bert", {"data_loader": {"batch_sampler": {"type": "bucket", "batch_size": 2}}}),
    "two_workers": (
        "gpt2",
        {
            "distributed.cuda_devices": [-1, -1],
            "trainer.cuda_device": ...,
            "data_loader.batch_size": 1,
        },
    ),
}


def config_of(kind):
    """With paths relative to the fixture's folder."""
    family, changes = KINDS[kind]
    make = runs.classifier_config if kind == "classifier" else runs.lm_config
    config = runs.changed(make(COMMON, family, rows=17, dropout=0.1), changes)
    text = json.dumps(config).replace(tiny.folder(family, dropout=0.1), family)
    return json.loads(text.replace(f"{os.getcwd()}/", ""))


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    for family in ("gpt2", "bert"):
        shutil.copytree(tiny.folder(family, dropout=0.1), family)
    for kind in KINDS:
        runs.train(config_of(kind), kind, include_package=["allennlp_finetune"])
        Path(kind, "model_state_e3_b0.th").rename(Path(kind, "last.th"))
        shutil.rmtree(Path(kind, "vocabulary/.transformer_lm"), ignore_errors=True)
        kept = ("config.json", "metrics.json", "record.jsonl", "best.th", "last.th", f"{POINT}.th")
        for path in [*Path(kind).glob("*.*"), *Path(kind).glob("vocabulary/.lock")]:
            if not path.name.endswith(kept):
                path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
