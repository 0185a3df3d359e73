"""`python -m allennlp_compat CONFIG`."""

import json
from pathlib import Path

import pytest
import torch
from allennlp.data import Vocabulary
from allennlp.models import BasicClassifier

from allennlp_compat import trial
from tests import forking, runs


def saved(changes):
    Path("config.json").write_text(json.dumps(runs.classifier_config(changes)))
    return "config.json"


def test_it_lists_every_obstacle_with_its_fix():
    Path("project").mkdir()
    Path("project/__init__.py").touch()
    Path("project/a.py").write_text("\nimport not_installed")
    Path("project/b.py").write_text("from allennlp.training.trainer import EpochCallback")
    Path("project/c.py").write_text("import sys; sys.exit()")
    config = saved(
        {
            "dataset_reader.lazy": False,
            "model.dropuot": 0.1,
            "trainer.checkpointer": {"model_save_interval": 5},
            "trainer.end_callbacks": ["x"],
        }
    )
    result = forking.python("-m", "allennlp_compat", config, "--include-package", "project")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    for text in (
        "a.py:2\n   Fix: pip install the package that has not_installed",
        "EpochCallback no longer exists. Subclass",
        "'dataset_reader.lazy' (set to False)",
        "dropuot",
        "'trainer.end_callbacks'",
        "Note: 'trainer.checkpointer.model_save_interval'",
        "c.py:1\n   Fix: Put the script",
        "Obstacles: 6.",
    ):
        assert text in result.stdout


def test_a_config_that_works_leaves_nothing_behind(capsys):
    config = saved({"random_seed": 1, "evaluation": {}, "trainer.cuda_device": 0})
    before = set(Path().iterdir())
    assert trial.report(config, [], "") == 0
    assert "Nothing stands in the way" in capsys.readouterr().out
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    "text, fix",
    [
        ("{a: std.extVar('UNSET_NAME')}", "Set the environment variable UNSET_NAME"),
        (
            "{dataset_reader: {type: 'mine'}, model: {}, trainer: {}, "
            "train_data_path: 'a', data_loader: {}}",
            "--include-package",
        ),
        ("[]", "must be an object"),
    ],
)
def test_a_config_that_does_not_start(text, fix, capsys):
    Path("config.jsonnet").write_text(text)
    assert trial.report("config.jsonnet", [], "") == 1
    assert fix in capsys.readouterr().out


class Normalized(BasicClassifier):
    """A bias before a norm is what the check objects to."""

    def __init__(self, vocab: Vocabulary, **keys):
        super().__init__(vocab, **keys)
        self._classification_layer = torch.nn.Sequential(
            self._classification_layer, torch.nn.BatchNorm1d(self._num_labels)
        )


def test_the_confidence_check_that_would_stop_the_run_is_an_obstacle(capsys):
    config = saved({"model.type": f"{__name__}.Normalized", "trainer": {"optimizer": "adam"}})
    assert trial.report(config, [], "") == 1
    assert "run_confidence_checks" in capsys.readouterr().out
