"""Each config in training_config/, on the demo data, with tiny models in place of the hub's."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from allennlp.common import Params
from allennlp.predictors import Predictor

from allennlp_finetune.commands.plan import plan_from_file
from tests import runs, tiny

pytestmark = pytest.mark.current
CONFIGS = sorted(path.name for path in (runs.ROOT / "training_config").glob("*.jsonnet"))


@pytest.fixture(scope="module")
def demo_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    subprocess.run([sys.executable, runs.ROOT / "scripts/make_demo_data.py", folder], check=True)
    return folder


@pytest.fixture(autouse=True)
def checkout(isolated, demo_data):
    Path("data").mkdir()
    for path in demo_data.iterdir():
        Path("data", path.name).write_text("".join(path.read_text().splitlines(True)[:40]))
    shutil.copytree(runs.ROOT / "training_config", "training_config")
    stand_ins = {
        "distilbert/distilgpt2": tiny.folder("gpt2", layers=6, n_positions=512),
        "distilbert/distilbert-base-uncased": tiny.folder(
            "distilbert", max_position_embeddings=512
        ),
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny.folder("llama", max_position_embeddings=256),
        ": 768": ": 16",
    }
    for path in Path("training_config").iterdir():
        text = path.read_text()
        for real, stand_in in stand_ins.items():
            text = text.replace(real, stand_in)
        path.write_text(text)


def train(name):
    config = Params.from_file(f"training_config/{name}.jsonnet").as_dict(quiet=True)
    return runs.train(config, f"runs/{name}")


@pytest.mark.parametrize("name", [name for name in CONFIGS if "adapted" not in name])
def test_builds(name):
    plan = plan_from_file(f"training_config/{name}")
    assert plan["steps"]["total"] > 0 and any(part["trained_weights"] for part in plan["parts"])


def test_from_a_language_model_to_a_classifier_and_a_tagger():
    adapted = train("masked_lm")
    assert [name for name in CONFIGS if "adapted" in name] == [
        "classifier_adapted.jsonnet",
        "tagger_adapted.jsonnet",
    ]
    results = {}
    for name in ("classifier_adapted", "tagger_adapted"):
        train(name)
        results[name] = runs.metrics(f"runs/{name}")
    assert all(0 <= found["validation_accuracy"] <= 1 for found in results.values())
    predictor = Predictor.from_path("runs/classifier_adapted/model.tar.gz", import_plugins=False)
    found = predictor.predict_json({"sentence": "the iterator"})
    assert adapted.tokenizer.convert_tokens_to_ids("iterator") in found["token_ids"]


def test_the_plugins_file_replaces_the_flag_and_dry_run_reports_mistakes():
    shutil.copy(runs.ROOT / ".allennlp_plugins", ".")
    override = json.dumps({"trainer.optimizer.layer_fix": 7})
    arguments = ["training_config/causal_lm.jsonnet", "-s", "run", "--dry-run", "-o", override]
    result = runs.command("train", *arguments, check=False)
    assert result.returncode == 1
    assert "'layer_fix' is 7" in result.stderr and "Use a number from 0 to 6" in result.stderr
