import json
from pathlib import Path

import pytest

from allennlp_finetune.commands.plan import plan_from_file
from allennlp_finetune.modeling.speedups import recomputing
from allennlp_finetune.reporting.plan_table import format_plan
from tests import runs

CHANGES = {
    "trainer.num_epochs": 3,
    "trainer.optimizer.layer_fix": 1,
    "trainer.optimizer.layer_decay": 0.5,
    "trainer.optimizer.no_decay": True,
    "trainer.learning_rate_scheduler": {"type": "cosine_annealing", "warmup_steps": 2},
    "trainer.callbacks": [{"type": "gradual_unfreeze"}],
}


def saved(config):
    Path("config.json").write_text(json.dumps(config))
    return "config.json"


def assert_plan_is_the_run(plan, config):
    trainer = runs.build(config).trainer
    names = {weight: name for name, weight in trainer.model.named_parameters()}
    real = {
        names[weight]: (group["initial_lr"], group["weight_decay"])
        for group in trainer.optimizer.param_groups
        for weight in group["params"]
    }
    watch = runs.Watch(trainer)
    trainer.train()
    groups = [group for part in plan["parts"] for group in part["groups"]]
    assert all(real[n] == (g["lr"], g["weight_decay"]) for g in groups for n in g["parameters"])
    for epoch, moved in enumerate(watch.epochs):
        planned = {n for g in groups if g["joins"]["epoch"] <= epoch for n in g["parameters"]}
        # The stock embedder never calls the transformer's pooler.
        assert moved == {name for name in planned if "pooler" not in name}
    assert plan["steps"]["total"] == len(watch.steps)
    assert sum(part["weights"] for part in plan["parts"]) == sum(w.numel() for w in names)


def test_the_commands_json_is_what_then_runs_and_no_folder_is_written():
    config = runs.lm_config(CHANGES, layers=4)
    path = saved(runs.changed(config, {"trainer.optimizer.layer_fix": 0}))
    before = set(Path().iterdir())
    override = json.dumps({"trainer.optimizer.layer_fix": 1})
    plan = json.loads(runs.command("plan", path, "--json", "-o", override, *runs.PLUGIN).stdout)
    assert set(Path().iterdir()) == before
    assert_plan_is_the_run(plan, config)
    memory = plan["memory_bytes"]
    assert memory["optimizer"] == pytest.approx(2 * memory["gradients"], rel=0.01)
    assert 0 < memory["gradients"] < memory["weights"] and memory["activations"] > 0
    table = format_plan(plan)
    assert "uses a weight of embeddings" in table and "from epoch 2" in table and "frozen" in table


@pytest.mark.parametrize("kind", ["classifier", pytest.param("lora", marks=pytest.mark.current)])
def test_for_other_models(kind):
    if kind == "classifier":
        config = runs.classifier_config(CHANGES, layers=3)
    else:
        config = runs.lm_config({**CHANGES, "model.lora": {"r": 2}}, layers=3)
    assert_plan_is_the_run(plan_from_file(saved(config)), config)


def test_the_memory_leaves_out_just_what_is_recomputed(monkeypatch):
    path = runs.write_lines("even.txt", ["the cat sat on the mat"] * 8)
    config = runs.lm_config({"train_data_path": path, "validation_data_path": ...})
    found = []
    for fewest in (2048, 1):
        monkeypatch.setattr(recomputing, "FEWEST_POSITIONS", fewest)
        found.append(plan_from_file(saved(config))["memory_bytes"]["activations"])
    assert 0.6 * found[0] < found[1] < 0.9 * found[0]


def test_targets_are_marked_and_workers_share_the_steps():
    path = runs.write_records("a.jsonl", [{"prompt": "the\x1b", "completion": " cat"}] * 16)
    changes = {
        "train_data_path": path,
        "validation_data_path": ...,
        "distributed.cuda_devices": [-1, -1],
    }
    plan = plan_from_file(saved(runs.lm_config(changes)))
    assert "the\\x1b« cat<|endoftext|>»" in format_plan(plan)
    assert (plan["steps"]["workers"], plan["steps"]["per_epoch"]) == (2, 2)
