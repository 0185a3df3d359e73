"""Against runs of release 57c1cdd: with dropout, shuffling, accumulation and unfreezing."""

import importlib
import json
import os
import shutil
from pathlib import Path

import pytest

from allennlp_finetune.modeling.reloadable import OMITTED, fill_omitted
from tests import runs
from tests.released_runs import KINDS

pytestmark = pytest.mark.current
RELEASED = Path(os.environ.get("RELEASED_RUNS", runs.ROOT / "tests/fixtures/released_runs"))


@pytest.mark.parametrize("recover", [False, True], ids=["from the start", "from its checkpoint"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_config_gives_the_same_weights(kind, recover, steps_run, monkeypatch):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    config = json.loads(Path(kind, "config.json").read_text())
    if recover:
        shutil.copytree(kind, "run")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    if "distributed" in config:
        flags = ["--include-package", "tests.counting", *["--recover"] * recover]
        runs.train_by_command(config, "run", *flags)
    else:
        runs.train(config, recover=recover)
    last, released = runs.last_weights("run"), runs.weights(kind, "last.th")
    if OMITTED in last:  # frozen weights must have the released ones' checksums
        fill_omitted(last, "", released, kind)
        del last[OMITTED]
    assert runs.largest_difference(last, released) < 1e-6
    assert runs.largest_difference(runs.weights("run"), runs.weights(kind)) < 1e-6
    assert runs.metrics("run") == pytest.approx(runs.metrics(kind), rel=1e-5)
    lines = map(json.loads, Path(kind, "record.jsonl").read_text().splitlines())
    first, _, last = (line["step"] for line in lines if line["kind"] == "epoch")
    assert steps_run() == list(range(first + 3 if recover else 1, last + 1))


@pytest.mark.parametrize(
    "path",
    [
        "data.reader.TransformerLanguageModelReader",
        "modeling.exporting.find_exportable",
        "modeling.head.LanguageModelHead",
        "modeling.model.TransformerLanguageModel",
        "modeling.objectives.Rows",
        "modeling.predictor.TransformerLanguageModelPredictor",
        "training.checkpointer.AtomicCheckpointer",
        "training.export.ExportTransformer",
        "training.optimizer.TransformerOptimizer",
        "training.recorder.RunRecorder",
        "training.scheduler.CosineAnnealing",
        "training.trainer.FinetuneTrainer",
        "training.trainer.NonFiniteError",
        "training.unfreeze.GradualUnfreeze",
        "training.workers.follow_trainable_set",
    ],
)
def test_a_released_path_still_leads_there(path):
    module, _, name = path.rpartition(".")
    assert callable(getattr(importlib.import_module(f"allennlp_finetune.{module}"), name))
