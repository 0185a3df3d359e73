"""Each config in training_config/, on the demo data, with tiny models in place of the hub's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from allennlp.common import Params
from allennlp.predictors import Predictor

from allennlp_finetune.host.commands.recipe import whole_config
from tests import runs, tiny

pytestmark = pytest.mark.usefixtures("archive_check")

ADAPTED = "runs/masked_lm/transformer"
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
        gap = "\n\n" if path.suffix == ".conll" else "\n"
        items = path.read_text().split(gap)
        Path("data", path.name).write_text(gap.join(items[:: len(items) // 40][:40]) + "\n")
    shutil.copytree(runs.ROOT / "training_config", "training_config")
    stand_ins = {
        "distilbert/distilgpt2": tiny.folder("gpt2", layers=6, n_positions=512),
        "distilbert/distilbert-base-uncased": tiny.folder(
            "distilbert", max_position_embeddings=512
        ),
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny.folder("llama", max_position_embeddings=256),
        "sentence-transformers/all-MiniLM-L6-v2": tiny.folder("bert", max_position_embeddings=512),
        "google-t5/t5-small": tiny.folder("t5"),
        ": 768": ": 16",
    }
    for path in Path("training_config").iterdir():
        text = path.read_text()
        for real, stand_in in stand_ins.items():
            text = text.replace(real, stand_in)
        path.write_text(text)


def train(name, **changes):
    config = Params.from_file(f"training_config/{name}.jsonnet").as_dict(quiet=True)
    return runs.train(runs.changed(config, {"trainer.max_steps": 8, **changes}), f"runs/{name}")


@pytest.mark.parametrize("name", CONFIGS)
def test_takes_steps_and_its_loss_falls(name):
    if "adapted" in name:
        shutil.copytree(tiny.folder("distilbert", max_position_embeddings=512), ADAPTED)
    config = Params.from_file(f"training_config/{name}").as_dict(quiet=True)
    # Scored on its own data, since a tiny random model has nothing to carry over to other rows.
    changes = {"validation_data_path": config["train_data_path"], "trainer.validate_first": True}
    changes.update({"dataset_reader.allow_overlap": True, "trainer.max_steps": 8})
    if {"type": "solve_head"} in config["trainer"].get("callbacks", ()):
        config["trainer"]["callbacks"].remove({"type": "solve_head"})  # it would leave no loss
    if "distributed" in config:
        runs.train_by_command(runs.changed(config, changes), "run")
    else:
        runs.train(runs.changed(config, changes))
    found = runs.metrics("run")
    assert found["validation_loss"] < found["initial_validation_loss"]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_recipe_is_the_whole_config(name):
    Path("alone.jsonnet").write_text(whole_config(Path("training_config", name)))
    expected = Params.from_file(f"training_config/{name}").as_dict(quiet=True)
    assert Params.from_file("alone.jsonnet").as_dict(quiet=True) == expected


def test_a_built_package_has_the_recipes_and_needs_no_flag_for_them():
    for name in ("setup.py", "README.md", "allennlp_compat.pth"):
        shutil.copy(runs.ROOT / name, name)
    shutil.copytree(runs.ROOT / "allennlp_finetune", "allennlp_finetune")
    build = [sys.executable, "setup.py", "build_py", "--build-lib", "built"]
    subprocess.run(build, check=True, capture_output=True)
    Path("elsewhere").mkdir()
    path = os.pathsep.join([os.path.abspath("built"), os.environ["PYTHONPATH"]])
    environment = {**os.environ, "PYTHONPATH": path}
    result = runs.command(
        "recipe", "text_classifier", cwd="elsewhere", env=environment, has_plugin=False
    )
    assert result.stdout == Path("training_config/text_classifier.jsonnet").read_text()


def test_from_a_language_model_to_a_classifier_and_a_tagger():
    token = train("masked_lm").tokenizer.convert_tokens_to_ids("iterator")
    names = dict.fromkeys(["dataset_reader.model_name", "model.model_name"], ADAPTED)
    for name, task in (("text_classifier", "text"), ("entity_tagger", "token")):
        labels = train(name, **names).labels
        pipeline = transformers.pipeline(f"{task}-classification", f"runs/{name}/transformer")
        assert token in pipeline.tokenizer.encode("the iterator")
        assert tuple(pipeline.model.config.id2label.values()) == labels
    train("classifier_adapted")
    predictor = Predictor.from_path("runs/classifier_adapted/model.tar.gz", import_plugins=False)
    assert token in predictor.predict_json({"sentence": "the iterator"})["token_ids"]


def test_the_plugins_file_replaces_the_flag_and_dry_run_reports_mistakes():
    shutil.copy(runs.ROOT / ".allennlp_plugins", ".")
    override = json.dumps({"trainer.optimizer.layer_fix": 7})
    arguments = ["training_config/causal_lm.jsonnet", "-s", "run", "--dry-run", "-o", override]
    result = runs.command("train", *arguments, check=False)
    assert result.returncode == 1
    assert "'layer_fix' is 7" in result.stderr and "Use a number from 0 to 6" in result.stderr
