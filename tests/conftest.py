import importlib
import logging
import os
import runpy
import shutil
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Before AllenNLP and torch read them. Subprocesses inherit them.
CACHE_ROOT = tempfile.mkdtemp(prefix="allennlp-tests-")
os.environ.update(ALLENNLP_CACHE_ROOT=CACHE_ROOT, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
os.environ.update(HF_HUB_CACHE=f"{CACHE_ROOT}/hub", HF_MODULES_CACHE=f"{CACHE_ROOT}/modules")
os.environ.update(HF_DEACTIVATE_ASYNC_LOAD="1")  # threads only slow a tiny model's loading
TESTS = os.path.dirname(__file__)
os.environ["PYTHONPATH"] = os.pathsep.join([os.path.dirname(TESTS), os.path.join(TESTS, "startup")])
runpy.run_path(os.path.join(TESTS, "startup", "sitecustomize.py"))

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_sessionstart(session):
    # The process that only hands out tests would keep its workers waiting.
    if not session.config.pluginmanager.has_plugin("dsession"):
        for name in ("tests.preloading", "tests.counting"):
            importlib.import_module(name)


def pytest_unconfigure():
    shutil.rmtree(CACHE_ROOT, ignore_errors=True)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, caplog, request):
    """Each test runs seeded in its own folder, and `allennlp train` leaves the logging alone."""
    import torch

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("allennlp.common.logging.prepare_global_logging", lambda *a, **k: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    caplog.set_level(logging.INFO, logger="allennlp_finetune")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    torch.manual_seed(0)
    # Each would add to every one of hundreds of runs.
    if "archive_check" not in request.fixturenames:
        monkeypatch.setattr("allennlp_finetune.exporting.archiving.expect", lambda *a, **k: None)
    if "result_check" not in request.fixturenames:
        monkeypatch.setattr("allennlp_finetune.host.result_check.check_result", lambda *args: None)


@pytest.fixture
def archive_check():
    """Runs in this process open their archive again and compare it, as commands always do."""


@pytest.fixture
def result_check(archive_check):
    """Runs in this process end with the check of their result, as commands always do."""


@pytest.fixture
def worse_is_better(monkeypatch):
    """So that a run's first epoch is its best."""
    from allennlp.training.metric_tracker import MetricTracker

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
