"""Two CPU workers on loopback, through the real command."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from allennlp.common.util import find_open_port

from tests import runs, saboteur  # noqa: F401
from tests.training.test_accumulation import REGULARIZER, SGD, split
from tests.training.test_resume import SABOTEUR, assert_same_run, eventful

TWO_WORKERS = {"distributed.cuda_devices": [-1, -1], "trainer.cuda_device": ...}
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}


def uneven(make_config, changes):
    """17 rows to train on and 7 to score, so that one worker runs out of each first."""
    config = make_config(
        {
            **SGD,
            **REGULARIZER,
            "trainer.grad_norm": 0.5,
            "trainer.optimizer.layer_fix": 1,
            "trainer.learning_rate_scheduler": {"type": "linear_with_warmup", "warmup_steps": 1},
            "trainer.callbacks": [{"type": "gradual_unfreeze"}, {"type": "saboteur"}],
            "validation_data_loader": {"batch_size": 1},
            "evaluate_on_test": True,
            **changes,
        },
        rows=17,
        layers=3,
    )
    return {**config, "test_data_path": config["validation_data_path"]}


def assert_equals_one_worker(make_config, folder):
    runs.train(uneven(make_config, {**split(8, 1), "validation_data_loader.batch_size": 7}), "one")
    assert runs.largest_difference(runs.last_weights(folder), runs.last_weights("one")) < 1e-5
    assert runs.metrics(folder) == pytest.approx(runs.metrics("one"), rel=1e-4)


def assert_workers_agree_and_thawed(folder, block, other_folder=None):
    first, thawed = (runs.weights(folder, f"worker0_epoch{epoch}.th") for epoch in (0, 1))
    other = runs.weights(other_folder or folder, "worker1_epoch1.th")
    assert runs.largest_difference(thawed, other) == 0
    assert any(block in name for name in runs.moved(first, thawed))
    assert not any(".0." in name for name in runs.moved(first, thawed))


def test_a_classifier_on_two_workers_equals_one():
    config = uneven(runs.classifier_config, {**split(2, 2), **TWO_WORKERS})
    runs.train_by_command(config, "two", *SABOTEUR, env=ENVIRONMENT)
    assert_equals_one_worker(runs.classifier_config, "two")
    assert_workers_agree_and_thawed("two", "layer.2.")


def test_a_language_model_on_two_nodes_equals_one_worker():
    nodes = {"cuda_devices": [-1], "num_nodes": 2, "primary_port": find_open_port()}
    config = uneven(runs.lm_config, {**split(2, 2), **TWO_WORKERS, "distributed": nodes})
    config["trainer"]["callbacks"].append({"type": "export_transformer"})

    def train(rank):
        flags = [*SABOTEUR, "--node-rank", rank]
        runs.train_by_command(config, f"node{rank}", *flags, env=ENVIRONMENT)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(train, (0, 1)))
    assert_equals_one_worker(runs.lm_config, "node0")
    assert_workers_agree_and_thawed("node0", "h.1.", "node1")
    for node in ("node0", "node1"):
        assert Path(node, "model.tar.gz").exists() and list(Path(node).glob("transformer/*model.*"))


def test_the_stock_trainer_freezes_and_thaws_with_no_flag():
    config = uneven(runs.lm_config, {"trainer.type": ..., **TWO_WORKERS})
    runs.train_by_command(config, "two", *SABOTEUR, env=ENVIRONMENT)
    assert_workers_agree_and_thawed("two", "h.1.")
    reader = runs.build(runs.lm_config()).trainer.data_loader.reader
    assert runs.metrics("two")["test_tokens"] == reader.rows("valid.txt").count().targets


def test_lora_on_two_workers_stops_at_sigterm_and_resumes_exactly():
    changes = {
        **TWO_WORKERS,
        "model.lora": {"r": 2, "lora_dropout": 0.1},
        "trainer.optimizer.layer_fix": 1,
        "trainer.optimizer.layer_decay": 0.5,
        "trainer.checkpointer": {},
        "trainer.num_epochs": 5,
        "trainer.callbacks": [{"type": "gradual_unfreeze"}, {"type": "saboteur"}],
    }
    config = runs.lm_config(eventful(changes), rows=17, layers=3, dropout=0.1)
    runs.train_by_command(config, "unbroken", *SABOTEUR, env=ENVIRONMENT)
    assert_workers_agree_and_thawed("unbroken", "h.1.attn.c_attn.lora_B")
    stopping = {**ENVIRONMENT, "SABOTAGE": "SIGTERM 4 parent"}
    result = runs.train_by_command(
        config, "run", *SABOTEUR, env=stopping, check=False, has_plugin=False
    )
    assert result.returncode != 0 and "with a checkpoint" in result.stdout
    runs.train_by_command(config, "run", *SABOTEUR, "--recover", env=ENVIRONMENT)
    assert_same_run("run")


def test_two_workers_validate_by_step_and_lose_nothing_when_one_of_them_fails(steps_run):
    changes = {"trainer.max_steps": 5, "trainer.validate_every_steps": 2}
    one = uneven(runs.lm_config, {**split(8, 1), **changes, "validation_data_loader.batch_size": 7})
    runs.train(one, "one")
    steps_run()
    config = uneven(runs.lm_config, {**split(2, 2), **TWO_WORKERS, **changes})
    flags = [*SABOTEUR, "--include-package", "tests.counting"]
    environment = {**ENVIRONMENT, "STEPS_FILE": os.environ["STEPS_FILE"]}
    failing = {**environment, "SABOTAGE": "error 4"}
    result = runs.train_by_command(config, "two", *flags, env=failing, check=False)
    assert result.returncode != 0 and "sabotaged" in result.stderr
    result = runs.train_by_command(config, "two", *flags, "--recover", env=environment)
    assert steps_run() == [1, 2, 3, 4, 5]
    assert runs.largest_difference(runs.weights("two"), runs.weights("one")) < 1e-5
    assert runs.metrics("two") == pytest.approx(runs.metrics("one"), rel=1e-4)
    assert len(result.stdout.splitlines()) < 20 and result.stdout.count("train.txt:") == 1
