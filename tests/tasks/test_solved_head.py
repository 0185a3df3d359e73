"""Mean pooling, `solve_head` and `calibrate`."""

import csv
import itertools
import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from allennlp.common.checks import ConfigurationError
from allennlp.training.metric_tracker import MetricTracker
from sklearn import linear_model, metrics

import allennlp_finetune as plugin
from allennlp_finetune.data.batches import batches_by_length
from allennlp_finetune.host.callbacks import solve_head
from allennlp_finetune.host.callbacks.fold_trials import FoldTrials
from allennlp_finetune.tasks.labelled import solving
from allennlp_finetune.tasks.labelled.annotation import Annotation
from allennlp_finetune.tasks.labelled.calibration import Calibration
from allennlp_finetune.tasks.labelled.head_rows import HeadRows
from allennlp_finetune.tasks.tagger import held_out
from allennlp_finetune.training.stepper import Stepper
from tests import runs, saboteur, tiny  # noqa: F401  (it registers a callback)
from tests.tasks import labelled
from tests.training.test_resume import roll_back

MEAN = {"model.pooling": "mean"}
BOTH = {"trainer.callbacks": ["export_transformer", "calibrate", "solve_head"]}


def rows_of(problem, values, targets):
    count = len(values)
    examples = [Annotation((str(index),), ()) for index in range(count)]
    return HeadRows(problem, values, targets, torch.ones(count), torch.arange(count), examples)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_with_mean_pooling_the_head_reads_the_mean_of_the_real_tokens(family):
    model, batch = labelled.model_and_batch("single_label", family, pooling="mean")
    body, mask = (
        transformers.AutoModel.from_pretrained(tiny.folder(family)),
        batch["attention_mask"],
    )
    states = body(batch["input_ids"].masked_fill(~mask, body.config.pad_token_id), mask)[0]
    mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    expected = torch.tanh(0.1 * torch.nn.functional.layer_norm(mean, mean.shape[1:]))
    assert not mask.all()
    torch.testing.assert_close(
        model.eval().head_features(batch).values, expected, atol=0.01, rtol=0
    )


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("changed", [None, "attention.self.query", "output.dense"])
def test_the_mean_skips_its_block_only_while_that_is_as_it_was_added(family, changed):
    model, batch = labelled.model_and_batch("single_label", family, pooling="mean")
    block, calls = model.transformer.base_model.encoder.layer[-1], []
    model(**batch)
    with torch.no_grad():
        for weight in block.get_submodule(changed).parameters() if changed else ():
            weight.normal_()
    block.attention.register_forward_hook(lambda *_: calls.append(1))
    found = model(**batch)["loss"]
    assert bool(calls) == bool(changed)
    ids = batch["input_ids"].masked_fill(~batch["attention_mask"], 0)
    labels = torch.tensor([model.targets_of(one)[0] for one in batch["examples"]])
    expected = model.transformer(ids, batch["attention_mask"], labels=labels).loss
    weights = [one for one in model.parameters() if one.requires_grad]
    pair = ([loss, *torch.autograd.grad(loss, weights)] for loss in (found, expected))
    torch.testing.assert_close(*pair, rtol=1e-3, atol=1e-6)


def test_mean_pooling_stays_fixed_is_exported_and_is_dropped_for_a_tagger(result_check):
    changes = {**MEAN, "trainer.callbacks": ["export_transformer"]}
    runs.train(labelled.config("single_label", changes))
    assert json.loads(Path("run/metrics.json").read_text())["check"].keys() >= {"export"}
    exported = transformers.AutoModelForSequenceClassification.from_pretrained("run/transformer")
    assert torch.equal(exported.bert.encoder.layer[2].attention.self.value.weight, torch.eye(16))
    names = dict.fromkeys(["model.model_name", "dataset_reader.model_name"], "run/transformer")
    for task, keys, blocks in [("single_label", MEAN, 3), ("tagger", {}, 2)]:
        model = runs.build(labelled.config(task, {**names, **keys}), task).model
        assert len(model.transformer.bert.encoder.layer) == blocks


def test_mean_pooling_is_refused_for_another_family_by_name():
    with pytest.raises(ConfigurationError, match="'pooling' is 'mean'.*distilbert model"):
        runs.build(labelled.config("single_label", MEAN, "distilbert"))


@pytest.mark.parametrize("problem", ["single_label", "multi_label", "regression"])
def test_the_solution_is_that_of_scikit_learn(problem, monkeypatch):
    monkeypatch.setattr(solving, "_FREEDOMS", (10.0,))
    features = torch.randn(300, 12) * torch.linspace(0.1, 3, 12) + 5
    noisy = features @ torch.randn(12, 3) + 3 * torch.randn(300, 3)
    noisy -= noisy.mean(0)
    unit = ((features - features.mean(0)) / features.var(0, correction=0).sum().sqrt()).numpy()
    oracle = linear_model.LogisticRegression(C=10, tol=1e-8)
    if problem == "single_label":
        targets = noisy.argmax(1)
        expected = oracle.fit(unit, targets).predict_proba(unit)
    elif problem == "multi_label":
        targets = noisy > 0
        expected = np.stack([oracle.fit(unit, y).predict_proba(unit)[:, 1] for y in targets.T], 1)
    else:
        targets = noisy[:, :1] / noisy.std()
        expected = linear_model.Ridge(0.1).fit(unit, targets).predict(unit).reshape(-1, 1)
    found = solving.solve(rows_of(problem, features, targets), expected.shape[1], True, True)
    logits = features @ found.weight.T + found.bias
    outputs = {"single_label": logits.softmax(1), "multi_label": logits.sigmoid()}
    np.testing.assert_allclose(outputs.get(problem, logits), expected, atol=0.02)
    assert sorted(found.held_out.owners.tolist()) == list(range(300))


@pytest.mark.parametrize("copy", ["é, {}", "é, {} ", "É,  {}", "e , {}", "e\u0301, {}"])
def test_held_out_rows_were_not_seen_even_where_they_repeat(copy):
    features, targets = torch.randn(60, 100).repeat(2, 1), torch.arange(120) % 2
    texts = [form.format(number) for form in ("é, {}", copy) for number in range(60)]
    examples = [Annotation((text,), (str(i % 2),)) for i, text in enumerate(texts)]
    rows = rows_of("single_label", features, targets)._replace(examples=examples)
    folds = solving.folds_of(rows, 7)
    assert torch.equal(folds[:60], folds[60:])
    held_out = solving.solve(rows, 2, True, True).held_out
    assert (held_out.values.argmax(1) == held_out.targets).float().mean() < 0.7


def test_the_temperature_is_the_true_one_and_right_rows_do_not_make_it_certain():
    logits = 2 * torch.randn(5000, 4)
    drawn = torch.multinomial(logits.softmax(1), 1)[:, 0]
    found = Calibration.of(rows_of("single_label", 3 * logits, drawn), True)
    assert found.scale == pytest.approx(1 / 3, rel=0.05)
    few = rows_of("single_label", torch.eye(2).repeat(4, 1), torch.arange(8) % 2)
    assert Calibration.of(few, True).applied_to(few).values.softmax(1).max() < 0.97


def test_thresholds_give_the_highest_f1():
    applies = torch.rand(200, 1) < 0.1
    rows = rows_of("multi_label", 2 * applies + torch.randn(200, 1) - 4, applies)
    precision, recall, _ = metrics.precision_recall_curve(applies, rows.values)
    best = max(2 * precision * recall / (precision + recall + 1e-12))
    chosen = Calibration.of(rows, True).applied_to(rows).values > 0
    assert metrics.f1_score(applies, chosen) == pytest.approx(best)


@pytest.mark.parametrize(
    "task, family, changes",
    [
        ("single_label", "bert", {**MEAN, "model.label_smoothing": 0.1}),
        ("multi_label", "bert", {**MEAN, "model.class_weights": "balanced"}),
        ("regression", "bert", {"model.lora": {"r": 2}}),
        ("single_label", "gpt2", {"model.class_weights": "balanced"}),
        ("tagger", "bert", {}),
    ],
)
def test_every_reported_score_is_that_of_the_archive(task, family, changes, result_check):
    config = labelled.config(task, {**BOTH, **changes}, family, rows=60)
    run = plugin.train(config, "run")
    scores = run.evaluate(config["validation_data_path"])
    assert "loss" in scores and ("temperature" in run.metrics) == (task != "regression")
    for name, score in scores.items():
        assert run.metrics[f"best_validation_{name}"] == pytest.approx(score, abs=1e-4), name
    assert not [one for one in run.metrics["check"]["findings"] if "constant" not in one]


def test_the_export_has_the_calibrated_probabilities_of_the_archive():
    run = plugin.train(labelled.config("single_label", {**BOTH, **MEAN}), "run")
    pipe = transformers.pipeline("text-classification", "run/transformer", top_k=None)
    found = {one["label"]: one["score"] for one in pipe(["the cat sat"])[0]}
    assert found == pytest.approx(run.predict(["the cat sat"])[0]["probs"], abs=1e-5)
    assert run.metrics["temperature"] != 1


def test_a_run_stops_where_steps_do_not_beat_the_solved_head_and_keeps_that(steps_run):
    callbacks = [{"type": "solve_head", "patience": 1}]
    changes = {"trainer.callbacks": callbacks, "trainer.optimizer.base.lr": 1.0}
    config = labelled.config("tagger", {**changes, "trainer.num_epochs": 5})
    runs.train(config)
    assert steps_run() == list(range(1, 7)) and runs.metrics("run")["best_step"] == 0
    runs.train(runs.changed(config, {"trainer.callbacks": [{**callbacks[0], "patience": 0}]}), "no")
    roll_back("run", "again", "e1_b0")
    runs.train(config, "again", recover=True)
    assert not steps_run()
    for other in ("no", "again"):
        assert runs.largest_difference(runs.weights("run"), runs.weights(other)) == 0


@pytest.mark.parametrize("changes", [{}, {"trainer.validate_every_steps": 4}])
@pytest.mark.parametrize("later_is_better", [1, -1])
def test_recovery_gives_the_same_calibrated_weights(changes, later_is_better, monkeypatch):
    monkeypatch.setattr(
        MetricTracker, "combined_score", lambda own, _: later_is_better * own._epoch_number
    )
    kept = {"trainer.checkpointer": {"keep_most_recent_by_count": None}, "trainer.num_epochs": 3}
    config = labelled.config("single_label", {**BOTH, **kept, **changes}, dropout=0.1)
    runs.train(config)
    assert runs.metrics("run")["best_step"] == (18 if later_is_better > 0 else 0)
    for point in ("e1_b0", "e3_b0", "none"):
        roll_back("run", point, point)
        runs.train(config, point, recover=True)
        assert runs.largest_difference(runs.weights("run"), runs.weights(point)) == 0
        assert runs.metrics(point) == runs.metrics("run")


def test_a_taggers_head_is_solved_on_a_sample_of_its_tokens_where_steps_follow(monkeypatch):
    sizes = []
    monkeypatch.setattr(solve_head, "_MOST_TOKENS_BEFORE_STEPS", 100)
    monkeypatch.setattr(
        solve_head,
        "solve",
        lambda rows, *a, **k: sizes.append(len(rows.values)) or solving.solve(rows, *a, **k),
    )
    for patience in (0, 1):
        changes = {"trainer.callbacks": [{"type": "solve_head", "patience": patience}]}
        runs.train(labelled.config("tagger", changes, rows=60), f"run{patience}")
    assert sizes[0] > 200 and 40 < sizes[1] < 120


def test_two_workers_solve_the_head_of_one():
    callbacks = [{"type": "solve_head", "patience": 0}, "calibrate"]
    config = labelled.config("single_label", {**MEAN, "trainer.callbacks": callbacks}, rows=60)
    runs.train(config)
    changes = {"distributed": {"cuda_devices": [-1, -1]}, "trainer.cuda_device": ...}
    runs.train_by_command(runs.changed(config, changes), "two")
    first, second = (plugin.load(one).predict(["a cat sat"])[0]["probs"] for one in ("run", "two"))
    assert first == pytest.approx(second, abs=0.02)


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_wrong_labels_lead_the_suspects_with_their_own_columns(suffix):
    pandas = pytest.importorskip("pandas")
    rows = [
        {
            "id": f"=A{index}",
            "text": f"{word} {word} {word} {word} {word} {one} {two}",
            "label": word,
        }
        for index, (word, one, two) in enumerate(
            (word, one, two)
            for word in ("cat", "hill")
            for one in tiny.WORDS[5:11]
            for two in tiny.WORDS[13:]
        )
    ]
    rows[3]["label"], rows[46]["label"] = "hill", "cat"
    frame, path = pandas.DataFrame(rows), f"rows.{suffix}"
    keys = {"orient": "records"} if suffix == "json" else {"index": False}
    getattr(frame, f"to_{suffix}")(path, **keys)
    changes = {"train_data_path": f"{path}#train", "validation_data_path": f"{path}#validation"}
    changes.update(MEAN)
    changes["trainer.callbacks"] = [{"type": "solve_head", "patience": 0}]
    runs.train(labelled.config("single_label", changes))
    with open("run/suspect_labels.csv", encoding="utf-8-sig") as file:
        found = list(csv.DictReader(file))
    assert len(found) == len(rows)
    top = {(row["id"], row["likelier_label"]) for row in found[:2]}
    assert top == {("'=A3", "cat"), ("'=A46", "hill")}
    assert 0.95 < runs.metrics("run")["cross_validation_accuracy"] < 1


@pytest.mark.parametrize(
    "changes, need",
    [
        ({"trainer.type": "gradient_descent"}, "the trainer 'finetune'"),
        ({"validation_data_path": ...}, "rows that are not trained on"),
        ({"trainer.moving_average": {"type": "exponential"}}, "without 'moving_average'"),
        ({"trainer.callbacks": [{"type": "solve_head", "cross_validate": True}]}, "without valid"),
    ],
)
def test_what_they_cannot_serve_is_refused_before_training(changes, need):
    with pytest.raises(ConfigurationError, match=need):
        runs.build(labelled.config("single_label", {**BOTH, **changes}))


def few_rows(changes=None, task="single_label"):
    callbacks = [{"type": "solve_head", "cross_validate": True}]
    own = {"trainer.callbacks": callbacks, "validation_data_path": ...}
    own.update({} if task == "tagger" else MEAN)
    own["trainer.checkpointer"] = {"keep_most_recent_by_count": None}
    return labelled.config(task, {**own, **(changes or {})}, rows=40, dropout=0.1)


@pytest.fixture
def verdict(monkeypatch):
    """Makes one side of the trials win: the other's logits are turned round."""
    run = FoldTrials.run

    def decide(steps_pay):
        def spoiled(*args):
            sides = list(run(*args))
            own = sides[not steps_pay]
            sides[not steps_pay] = own._replace(values=-own.values)
            return sides

        monkeypatch.setattr(FoldTrials, "run", spoiled)

    return decide


@pytest.mark.parametrize(
    "solved, trained, steps_pay",
    [
        ((8, 1.0), (8, 0.1), True),  # the same mistakes, made with less confidence
        ((8, 0.1), (8, 1.0), False),
        ((8, 0.1), (7, 1.0), True),  # a mistake fewer, at a higher loss
        ((8, 1.0), (8, 1.0), False),
    ],
)
def test_steps_are_chosen_by_a_better_score_or_a_lower_loss(
    solved, trained, steps_pay, monkeypatch, steps_run
):
    def with_mistakes(rows, count, margin):
        labels = rows.values.size(1)
        logits = torch.eye(labels)[rows.targets]
        logits[:count] = margin * logits[:count].roll(1, 1)
        return rows._replace(values=logits)

    def run(trials, rows, solution):
        return [with_mistakes(solution.held_out, *side) for side in (solved, trained)]

    monkeypatch.setattr(FoldTrials, "run", run)
    runs.train(few_rows())
    assert bool(steps_run()) == steps_pay


@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression", "tagger"])
@pytest.mark.parametrize("steps_pay", [True, False])
def test_trials_on_folds_leave_no_trace_in_the_run_that_they_choose(task, steps_pay, verdict):
    verdict(steps_pay)
    keys = {"trainer.cache_frozen": True, "trainer.optimizer.embeddings_lr": 0.0}
    config = few_rows({**keys, "trainer.optimizer.layer_fix": 1}, task)
    runs.train(config)
    plain = {"type": "solve_head", **({} if steps_pay else {"patience": 0})}
    runs.train(runs.changed(config, {"trainer.callbacks": [plain]}), "plain")
    tried, expected = runs.weights("run"), runs.weights("plain")
    differing = {name for name in tried if not torch.equal(tried[name], expected[name])}
    is_calibrated = steps_pay and task != "regression"
    assert {name.split(".")[-2] for name in differing} == (
        {"classifier"} if is_calibrated else set()
    )
    assert runs.metrics("run").get("training_loss") == runs.metrics("plain").get("training_loss")


@pytest.mark.parametrize("layout", ["words", "spans"])
def test_a_taggers_score_from_held_out_logits_is_that_of_its_validation(layout):
    """With words of several pieces, and texts of several windows."""
    rows = list(labelled.records("tagger", 30))
    for row in rows[::7]:
        row["tags"] = ["B-PET"] * len(row["tags"])  # so that the model makes mistakes
    for row in rows:
        row["tokens"] = [f"{word}s" if word in ("dog", "red") else word for word in row["tokens"]]
        if layout == "spans":
            row["text"], _ = " ".join(row.pop("tokens")), row.pop("tags")
            found = re.finditer("cat dogs|bird|hill", row["text"])
            row["spans"] = [[one.start(), one.end(), one[0][0]] for one in found]
    changes = {"train_data_path": runs.write_records("rows.jsonl", rows), "trainer.num_epochs": 4}
    changes.update({"validation_data_path": ..., "dataset_reader.max_length": 10})
    built = runs.build(labelled.config("tagger", changes))
    built.run()
    model, instances = built.model.eval(), list(built.trainer.data_loader.iter_instances())
    batches = (batch for _, batch in batches_by_length(instances[::-1]))
    logits = HeadRows.joined([model.head_rows(one, model(**one)["logits"]) for one in batches])
    expected = model.get_metrics(reset=True)["f1"]
    assert 0 < expected < 1 and held_out.scores_of(logits, model, instances) == ("f1", expected)
    folds, examples = solving.folds_of(logits, 5).tolist(), logits.examples
    pairs = {(examples[owner].record, fold) for owner, fold in zip(logits.owners.tolist(), folds)}
    assert len(examples) > 30 and len(set(folds)) == 5 and len(pairs) == 30


def test_texts_that_differ_only_in_punctuation_share_a_fold():
    words = [[word, "sat"] for word in tiny.WORDS]
    examples = [Annotation(one) for one in [*words, *([*one, "."] for one in words[::-1])]]
    rows = rows_of("single_label", *torch.zeros(2, len(examples)))._replace(examples=examples)
    first, second = solving.folds_of(rows, 5).chunk(2)
    assert first.tolist() == second.flip(0).tolist() and len(first.unique()) == 5


@pytest.mark.parametrize("keys", [{"cross_validate": True}, {"patience": 0}])
def test_a_tagger_without_validation_data_is_scored_on_all_of_its_tokens(keys, monkeypatch):
    config = few_rows({"trainer.callbacks": [{"type": "solve_head", **keys}]}, "tagger")
    config["trainer"]["max_steps"] = 1
    runs.train(config, "whole")
    monkeypatch.setattr(solve_head, "_MOST_TOKENS_BEFORE_STEPS", 50)
    runs.train(config)
    assert len({runs.metrics(one)["cross_validation_f1"] for one in ("whole", "run")}) == 1


def test_a_tagger_with_too_many_tokens_to_cross_validate_is_refused(monkeypatch):
    monkeypatch.setattr(solve_head, "_MOST_TOKENS", 50)
    with pytest.raises(ConfigurationError, match="at most 50 tokens"):
        runs.train(few_rows(task="tagger"))


def test_no_trial_trains_on_a_row_that_it_scores(monkeypatch):
    """The labels are random, so only a row that was trained on can be known."""
    found, run = [], FoldTrials.run
    monkeypatch.setattr(FoldTrials, "run", lambda *args: found.extend(run(*args)) or found)
    texts = list(dict.fromkeys(tiny.sentences(200)))[:40]
    labels = np.random.default_rng(0).permutation(["a", "b"] * 20).tolist()
    path = runs.write_records(
        "random.jsonl", [{"text": t, "label": k} for t, k in zip(texts, labels)] * 2
    )
    changes = {"trainer.num_epochs": 20, "data_loader.batch_size": 40, "model.dropout": False}
    config = few_rows({**changes, "train_data_path": path, "trainer.optimizer.base.lr": 0.01})
    runs.train(config)
    runs.train(runs.changed(config, {"trainer.callbacks": ["solve_head"]}), "plain")
    assert plugin.load("plain").evaluate(path)["accuracy"] > 0.8
    assert len(found[1].values) == 80
    assert (found[1].values.argmax(1) == found[1].targets).float().mean() < 0.65


def test_a_cross_validated_run_recovers_from_a_trial_and_from_its_steps(verdict, monkeypatch):
    verdict(True)
    runs.train(config := few_rows())
    for point in ("e1_b0", "e2_b0"):
        roll_back("run", point, point)
    step, calls = Stepper.train_step, itertools.count()

    def interrupted(*args):
        if next(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return step(*args)

    monkeypatch.setattr(Stepper, "train_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        runs.train(config, "stopped")
    for folder in ("e1_b0", "e2_b0", "stopped"):
        runs.train(config, folder, recover=True)
        assert runs.largest_difference(runs.weights("run"), runs.weights(folder)) == 0
        assert runs.metrics(folder) == runs.metrics("run")


def test_a_run_that_is_stopped_in_its_last_epoch_leaves_the_calibrated_head(verdict, monkeypatch):
    verdict(True)
    config = few_rows()
    config["trainer"]["callbacks"].append("saboteur")
    monkeypatch.setenv("SABOTAGE", "SIGINT 15")
    with pytest.raises(KeyboardInterrupt):
        runs.train(config)
    head = {"trainer.callbacks": [{"type": "solve_head", "patience": 0}]}
    runs.train(runs.changed(config, head), "head")
    assert runs.largest_difference(runs.weights("run"), runs.weights("head")) == 0
