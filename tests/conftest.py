import logging
import os
import shutil
import sys
import tempfile

# Before AllenNLP and torch read them. Subprocesses inherit all three.
CACHE_ROOT = tempfile.mkdtemp(prefix="allennlp-tests-")
os.environ.update(ALLENNLP_CACHE_ROOT=CACHE_ROOT, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")

import pytest  # noqa: E402
import torch  # noqa: E402
from allennlp.training.metric_tracker import MetricTracker  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

import allennlp_finetune  # noqa: E402, F401
from tests import counting, tiny  # noqa: E402, F401

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if tiny.IS_CLASSIC and item.get_closest_marker("current"):
        pytest.skip("needs today's torch and transformers")


def pytest_unconfigure():
    shutil.rmtree(CACHE_ROOT, ignore_errors=True)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, caplog, request):
    """Each test runs seeded in its own folder, and `allennlp train` leaves the logging alone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("allennlp.common.logging.prepare_global_logging", lambda *a, **k: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    caplog.set_level(logging.INFO, logger="allennlp_finetune")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    torch.manual_seed(0)
    if "result_check" not in request.fixturenames:  # it would add to each of hundreds of runs
        monkeypatch.setattr("allennlp_finetune.checking.check_result", lambda *args: None)


@pytest.fixture
def result_check():
    """Runs in this process end with the check of their result, as commands always do."""


@pytest.fixture
def worse_is_better(monkeypatch):
    """So that a run's first epoch is its best."""
    score = MetricTracker.combined_score
    monkeypatch.setattr(MetricTracker, "combined_score", lambda *args: -score(*args))


@pytest.fixture
def steps_run(tmp_path, monkeypatch):
    """A function that gives the numbers of the steps which ran since it was last called."""
    path = tmp_path / "steps_run"
    monkeypatch.setenv("STEPS_FILE", str(path))

    def take():
        steps = list(map(int, path.read_text().split())) if path.exists() else []
        path.write_text("")
        return steps

    return take
