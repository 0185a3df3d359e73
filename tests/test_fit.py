"""`fit`, `train` and `load`."""

import json
import logging
import os
import signal
import sys
from pathlib import Path

import pytest
from allennlp.common.checks import ConfigurationError
from allennlp.common.logging import prepare_global_logging
from allennlp.training.callbacks import TrainerCallback

import allennlp_finetune as plugin
from allennlp_finetune.host.fitting import budget, recipes
from allennlp_finetune.host.fitting.task_finding import find_job
from tests import runs, tiny
from tests.tasks import labelled

SHORT = {"trainer.min_steps_per_epoch": 1, "trainer.num_epochs": 2}
CHAT = [{"role": "user", "content": "a cat"}, {"role": "assistant", "content": "sat"}]
ANSWERS = "".join(f"why {n}?,it is number {n}\n" for n in range(5))


@pytest.fixture(autouse=True)
def short_epochs(monkeypatch):
    monkeypatch.setattr(recipes, "_STEPS_AN_EPOCH", 2)


def fit(data, folder="run", family="bert", **keys):
    return plugin.fit(data, folder, model=tiny.folder(family), **keys)


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.mark.parametrize(
    "name, content, flags, task, keys",
    [
        ("a.csv", "text,label\na,b\n", {}, "classify", {}),
        ("a.csv", "My title\n\nid;Text;Label\n1;a;b\n", {}, "classify", {}),
        ("a.txt", "text\tlabel\na b\tO\n", {}, "classify", {}),
        (
            "a.csv",
            "a b,x\nc d,y\n",
            {"text": 0, "label": 1},
            "classify",
            {"text_key": 0, "label_key": 1},
        ),
        (
            "a.csv",
            "p,h,x,y\na,b,0,1\n",
            {"text": ["p", "h"], "label": ["x", "y"]},
            "classify",
            {"text_key": "p", "text_pair_key": "h", "label_key": ["x", "y"]},
        ),
        (
            "a.jsonl",
            {"post": {"body": "a"}, "label": ["b"]},
            {"text": "post.body"},
            "classify",
            {"text_key": "post.body"},
        ),
        ("a.jsonl", {"text": "Ada", "label": [[0, 3, "PER"]]}, {}, "tag", {}),
        (
            "a.jsonl",
            {"body": "Ada", "e": [{"start": 0, "end": 3, "label": "P"}]},
            {"text": "body", "label": "e"},
            "tag",
            {"text_key": "body", "spans_key": "e"},
        ),
        ("a.jsonl", {"tokens": ["a"], "ner": ["O"]}, {"label": "ner"}, "tag", {"tags_key": "ner"}),
        ("a.jsonl", {"tokens": ["a"], "tags": ["O"]}, {}, "tag", {}),
        ("a.txt", "Ada B-PER\nwrote O\n\nIt O\n", {}, "tag", {}),
        ("a.conllu", "1\ta\n", {}, "tag", {}),
        ("a.txt", "A cat sat.\nIt ran away\n", {}, "adapt", {}),
        ("a.csv", "text\na cat\n", {}, "adapt", {}),
        (
            "a.csv",
            "id,body\n1,a\n",
            {"task": "adapt", "text": "body"},
            "adapt",
            {"text_key": "body"},
        ),
        ("a.jsonl", {"messages": CHAT}, {}, "generate", {"messages_key": "messages"}),
        ("a.jsonl", {"instruction": "a", "output": "b"}, {}, "generate", {}),
        (
            "a.csv",
            "q,a\n" + ANSWERS,
            {"text": "q", "label": "a"},
            "generate",
            {"prompt_key": "q", "completion_key": "a"},
        ),
    ],
)
def test_the_task_and_the_readers_keys_follow_from_the_file(name, content, flags, task, keys):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    assert find_job(name, *map(flags.get, ("task", "text", "label")), {}) == (task, keys)


@pytest.mark.parametrize(
    "flags, problem",
    [
        ({}, "no field is called 'label'"),
        ({"label": "queue"}, "--text"),
        ({"text": "bdy", "label": "queue"}, "'bdy'"),
    ],
)
def test_missing_fields_are_listed_and_no_folder_is_made(flags, problem):
    Path("a.csv").write_text("id;body;queue\n1;a cat;pets\n")
    with pytest.raises(ConfigurationError, match=problem) as caught:
        fit("a.csv", **flags)
    assert "'id', 'body', 'queue'" in str(caught.value) and not Path("run").exists()


@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression", "pairs", "tagger"])
def test_its_config_gives_the_same_model_and_nothing_spare_is_kept(task):
    rows = list(labelled.records(task, 510 if task == "single_label" else 40))
    for number, row in enumerate(rows if task == "regression" else ()):
        row["label"] += number / 1000
    keys = {"text": ["text", "more"]} if task == "pairs" else {}
    run = fit(rows, overrides=SHORT, **keys)
    assert ("best_validation_loss" in run.metrics) == (task == "single_label")
    assert any(name.startswith("cross_validation") for name in run.metrics)
    assert (config_of("run")["model"].get("problem") == "regression") == (task == "regression")
    card = Path("run/transformer/README.md").read_text()
    assert ("cross_validation" in card) != ("best_validation" in card)
    assert [path.name for path in Path("run").glob("*.th")] == ["best.th"]
    assert Path("run/report.html").exists() and not Path("run/frozen_cache").exists()
    assert plugin.train("run/config.json", "again").predict(rows[:5]) == run.predict(rows[:5])


def test_a_frame_gives_what_its_csv_gives_and_gets_its_predictions():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(labelled.records("single_label", 30), index=["x"] * 30)
    frame = frame.rename(columns={"text": "body"}).astype({"label": "category"})
    frame.iloc[2, 0] = None
    frame.to_csv("rows.csv", index=False)
    run = fit(frame, text="body")
    fit("rows.csv", "file", text="body")
    assert runs.largest_difference(runs.weights("run"), runs.weights("file")) == 0
    found = run.predict(frame)
    assert list(found) == ["body", "label", "prediction", "confidence"] and len(frame.columns) == 2
    assert found["prediction"].isna().tolist() == [row == 2 for row in range(30)]
    (last,) = run.predict([frame["body"].iloc[-1]])
    assert found["confidence"].iloc[-1] == pytest.approx(last["probs"][last["label"]], abs=1e-5)
    right = (found["prediction"] == frame["label"].astype(str)).sum()
    assert run.evaluate(frame)["accuracy"] == pytest.approx(right / 29)
    assert "suspect_labels.csv" in Path("run/report.html").read_text()
    assert fit(frame, text="body", force=True).metrics.keys() == run.metrics.keys()


def test_chats_and_text_train_a_language_model():
    chats = [{"messages": [{**CHAT[0], "content": text}, CHAT[1]]} for text in tiny.sentences(30)]
    template = {"dataset_reader.chat_template": tiny.CHAT_TEMPLATE}
    assert "completion" in fit(chats, family="llama", overrides=template).predict("a cat")[0]
    scores = fit(tiny.sentences(200), "text", "gpt2", test=["a red dog flew and flew"]).metrics
    assert scores["best_validation_perplexity"] < scores["initial_validation_perplexity"]
    assert "test_perplexity" in scores


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_minutes_become_steps_or_an_error_at_once(family, monkeypatch):
    monkeypatch.setattr(budget, "_product_rate", lambda: 1.5e7)
    monkeypatch.setattr("allennlp_finetune.host.fitting.fit.run", lambda c, *a, **k: sys.exit(c))
    rows = list(labelled.records("single_label", 900)) if family == "bert" else tiny.sentences(900)
    with pytest.raises(ConfigurationError, match="--minutes is 0.1, but .* takes about"):
        fit(rows, family=family, minutes=0.1)
    steps = []
    for minutes in (0.6, 0.7) if family == "bert" else (2, 4):
        with pytest.raises(SystemExit) as caught:
            fit(rows, family=family, minutes=minutes)
        steps.append(caught.value.code["trainer"]["max_steps"])
    assert steps[0] < steps[1]


@TrainerCallback.register("interrupts_once", exist_ok=True)
class InterruptsOnce(TrainerCallback):
    def on_batch(self, trainer, *args, **keys):
        if trainer.loop.state.step == 2 and Path("interrupt").exists():
            Path("interrupt").unlink()
            os.kill(os.getpid(), signal.SIGINT)


def test_ctrl_c_and_recover_lose_nothing(steps_run):
    rows = list(labelled.records("tagger", 60))
    changes = {**SHORT, "trainer.callbacks": ["solve_head", "calibrate", "interrupts_once"]}
    changes["dataset_reader.validation_fraction"] = 0.1
    fit(rows, "unbroken", overrides=changes)
    steps = steps_run()
    Path("interrupt").touch()
    with pytest.raises(KeyboardInterrupt):
        fit(rows, overrides=changes)
    with pytest.raises(ConfigurationError, match="--recover"):
        fit(rows, overrides=changes)
    for _ in range(2):
        fit(rows, overrides=changes, recover=True)
    assert steps_run() == steps
    assert runs.largest_difference(runs.weights("run"), runs.weights("unbroken")) == 0


def test_a_call_leaves_logging_as_it_was_and_a_failed_start_blocks_no_folder(monkeypatch):
    monkeypatch.setattr("allennlp.common.logging.prepare_global_logging", prepare_global_logging)
    root, config = logging.getLogger(), labelled.config()
    before = root.handlers[:], root.level, sys.excepthook
    with pytest.raises(ConfigurationError, match="pooling"):
        plugin.train(config, "run", {"model.pooling": "max"})
    Path("run/notes.txt").touch()
    with pytest.raises(ConfigurationError, match="not empty"):
        plugin.train(config, "run")
    Path("run/notes.txt").unlink()
    assert plugin.train(config, "run").metrics["epoch"] == 1
    with pytest.raises(ConfigurationError, match="not empty"):
        plugin.train(config, "run")
    assert (root.handlers, root.level, sys.excepthook) == before
    assert "Epoch 1" in Path("run/out.log").read_text()


def test_the_command_needs_no_package_and_train_names_the_one_it_lacks():
    data = runs.write_records("my rows.jsonl", labelled.records("single_label", 20))
    runs.command("fit", data, "--model", tiny.folder("bert"), has_plugin=False)
    assert plugin.load("runs/my rows").predict("a cat")[0]["label"] in ("pet", "place", "other")
    arguments = "train", "runs/my rows/config.json", "-s", "again"
    (line,) = runs.command(*arguments, check=False, has_plugin=False).stderr.splitlines()
    assert "--include-package allennlp_finetune" in line and not Path("again").exists()


def test_a_frame_without_names_gets_predictions_of_its_own_type():
    pandas = pytest.importorskip("pandas")
    rows = [
        (one["text"], int(one["label"] == "pet")) for one in labelled.records("single_label", 30)
    ]
    run = fit(frame := pandas.DataFrame(rows), text=0, label=1)
    assert len(pandas.read_csv("run/suspect_labels.csv")) == 30
    found = run.predict(frame.assign(prediction="old"))
    assert (found["prediction"] == found[1]).mean() == run.evaluate(frame)["accuracy"]
    assert set(found["input_prediction"]) == {"old"}
    assert set(run.predict(frame.astype(str))["prediction"]) <= {"0", "1"}
    assert run.predict([None, float("nan"), " ", "a"])[:3] == [{}] * 3
    for wrong in ("run/suspect_labels.csv", [("a", "b")]):
        with pytest.raises(ConfigurationError, match="Give "):
            run.predict(wrong)
    modes = {path.stat().st_mode for path in Path("run/transformer").iterdir()}
    assert len(modes) == 1


@pytest.mark.parametrize(
    "rows, labels, validated, epochs, frozen, decides",
    [
        (300, 3, 0, 2, 0.34, "by folds"),
        (600, 100, 0, 2, 0.5, "by folds"),
        (600, 3, 0, 3, 0.34, "at the end"),
        (600, 30, 30, 2, 0.5, "at the end"),
        (600, 3, 600, 3, 0.34, "at the end"),
        (1000, 3, 300, 3, 0.34, "by epoch"),
        (3300, 3, 0, 2, 0.34, "by step"),
    ],
)
def test_the_length_and_the_validations_follow_from_the_counts(
    rows, labels, validated, epochs, frozen, decides, monkeypatch
):
    monkeypatch.setattr("allennlp_finetune.host.fitting.fit.run", lambda c, *a, **k: sys.exit(c))
    records = [{"text": f"a {n}", "label": f"c{n % labels}"} for n in range(rows + validated)]
    with pytest.raises(SystemExit) as caught:
        fit(records[:rows], validation=records[rows:] or None)
    trainer = caught.value.code["trainer"]
    solving, after = trainer["callbacks"][:2]
    ways = {
        "by folds": solving.get("cross_validate"),
        "at the end": after.get("validation_start") == epochs - 1,
        "by epoch": solving.get("patience") == 1,
        "by step": "validate_every_steps" in trainer,
    }
    assert [name for name, applies in ways.items() if applies] == [decides]
    assert ("validation_data_path" in caught.value.code) == (decides != "by folds")
    assert (trainer["num_epochs"], trainer["optimizer"]["layer_fix_ratio"]) == (epochs, frozen)


@pytest.mark.parametrize("words, is_split", [(10, False), (200, True)])
def test_a_few_texts_to_tag_are_split_if_they_are_long(words, is_split, monkeypatch):
    monkeypatch.setattr("allennlp_finetune.host.fitting.fit.run", lambda c, *a, **k: sys.exit(c))
    with pytest.raises(SystemExit) as caught:
        fit([{"text": f"cat {n}" + " sat" * words, "spans": [[0, 3, "PET"]]} for n in range(20)])
    assert ("validation_data_path" in caught.value.code) == is_split


def test_a_small_file_is_split_on_request_and_one_that_cannot_be_scored_says_so(capsys):
    rows = list(labelled.records("single_label", 20))
    run = fit(rows, overrides={"dataset_reader.validation_fraction": 0.3})
    assert "best_validation_accuracy" in run.metrics
    capsys.readouterr()
    run = fit([{"text": "a cat", "label": "a"}, {"text": "a dog", "label": "b"}], "two")
    assert "training_loss" not in run.metrics and "no score" in "".join(capsys.readouterr())


def test_with_bf16_a_pass_fits_in_less_time(monkeypatch):
    monkeypatch.setattr(budget, "_product_rate", lambda: 1.5e6)
    rows, needed = list(labelled.records("single_label", 900)), []
    for has_bf16 in (False, True):
        monkeypatch.setattr(budget.linear, "has_native_bf16", lambda own=has_bf16: own)
        with pytest.raises(ConfigurationError) as caught:
            fit(rows, minutes=0.1)
        needed.append(float(str(caught.value).partition("takes about ")[2].split()[0]))
    assert needed[1] < 0.8 * needed[0]
