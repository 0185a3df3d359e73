"""What a person sees, through the real command."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests import runs
from tests.training.test_distributed import TWO_WORKERS

BAR = re.compile(r"step \d+/\d+ .* left")


@pytest.fixture(autouse=True)
def no_warnings_on_import(monkeypatch):
    """Google's client warns of the classic stack's Python, before any command starts."""
    monkeypatch.setenv("PYTHONWARNINGS", "ignore::FutureWarning")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def lines_of(result):
    return (result.stdout + result.stderr).splitlines()


def test_a_run_prints_what_a_person_needs_and_logs_the_rest():
    changes = {
        "trainer.validate_first": True,
        "trainer.validate_every_steps": 3,
        "trainer.optimizer.base.lr": 2e-5,
        "trainer.callbacks": [{"type": "gradual_unfreeze"}, {"type": "export_transformer"}],
        "test_data_path": runs.write_lines("\x1b[2Jtest.txt", ["the cat"]),
        "evaluate_on_test": True,
    }
    result = runs.train_by_command(runs.lm_config(changes), "run", fresh=True)
    expected = [
        "train.txt: 16 text documents",
        "valid.txt: 7 text documents",
        "test.txt: 1 text documents",
        "Warning: The run ends",
        "Training .* weights .* at a rate of 2e-05",
        "8 steps in 2 epochs",
        "Stage 0 of 2",
        "Before training: perplexity",
        "Step 3 .*perplexity",
        "Stage 1 of 2",
        "Step 6 .*perplexity",
        "Step 8 .*perplexity",
        "The best weights are those of step 8: perplexity .* before training",
        "exported to run/transformer",
        "On the test data: perplexity",
        "run/metrics.json",
        "run/model.tar.gz",
        "Tried on the raw text of 7 validation records",
    ]
    lines = result.stdout.splitlines()
    assert len(lines) == len(expected) and "\x1b" not in result.stdout, result.stdout
    assert [line for line, text in zip(lines, expected) if not re.search(text, line)] == []
    assert all(BAR.match(line) and len(line) <= 80 for line in result.stderr.splitlines())
    assert "step 8/8" in result.stderr
    log = Path("run/out.log").read_text()
    assert "trainer.optimizer.type = transformer" in log and "Step 6 " in log

    Path("ask.jsonl").write_text('{"text": "the cat"}\n{"txt": "a dog"}\n')
    result = runs.command("predict", "run/model.tar.gz", "ask.jsonl", *runs.PLUGIN, check=False)
    assert lines_of(result) == [result.stderr.strip()]
    assert result.stderr.startswith("Error: ask.jsonl, line 2: An input needs")


def test_in_a_terminal_the_bar_fits_and_no_line_runs_into_it():
    # The bar is drawn ten times a second, so an epoch must last longer than that.
    length = {"trainer.num_epochs": 3, "trainer.min_steps_per_epoch": 100}
    config = runs.lm_config({**length, "trainer.optimizer.base.lr": 2e-5})
    screen, terminal = os.openpty()
    output = b""

    def run():
        try:
            runs.train_by_command(config, "run", terminal=os.ttyname(terminal))
        finally:
            os.close(terminal)

    with ThreadPoolExecutor() as threads, open(screen, "rb", 0) as file:
        running = threads.submit(run)
        with pytest.raises(OSError):  # a terminal's end of file
            while True:
                output += file.read(4096)
        running.result()
    pieces = re.split(r"[\r\n]+", output.decode())
    bars = [piece for piece in pieces if BAR.match(piece)]
    assert max(map(len, bars)) < 80 and any("lr 2.0e-05" in bar for bar in bars)
    assert sum(piece.startswith("Step ") for piece in pieces) == 3


def test_the_full_console_has_all_that_allennlp_logs():
    result = runs.train_by_command(runs.lm_config({"trainer.console": "full"}), "run")
    assert "trainer.optimizer.type = transformer" in result.stdout
    assert len(result.stdout.splitlines()) > 150


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"train_data_path": "tran.txt"}, "Error: tran.txt: there is no such file"),
        ({"data_loader.batch_size": 0}, "ValueError: batch_size must be at least 1"),
        ({**TWO_WORKERS, "trainer.presicion": "bf16"}, "Error: Unknown key 'trainer.presicion'"),
    ],
    ids=["data", "a stock component", "in a worker"],
)
def test_an_error_is_its_message_and_the_log_has_the_traceback(changes, message):
    result = runs.train_by_command(runs.lm_config(changes), "run", check=False)
    assert result.returncode == 1 and "Traceback" not in result.stdout + result.stderr
    assert message in result.stderr.splitlines()[-2] and len(lines_of(result)) < 6
    assert "run/out.log" in result.stderr and "Traceback" in Path("run/out.log").read_text()


def test_a_stock_readers_error_names_its_file():
    config = runs.classifier_config({"trainer.type": "finetune"})
    runs.write_lines("valid.jsonl", ['{"text": oops'])
    result = runs.train_by_command(config, "run", check=False)
    assert re.search("Error while reading .*valid.jsonl: JSONDecodeError", result.stderr)


def test_a_config_that_does_not_parse():
    Path("bad.jsonnet").write_text("{model: }")
    result = runs.command("train", "bad.jsonnet", "-s", "run", *runs.PLUGIN, check=False)
    assert "bad.jsonnet:1:9" in result.stderr and "Traceback" not in result.stderr
