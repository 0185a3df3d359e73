"""The check that ends a run. Each fault that it must catch is put back for its test."""

import dataclasses
from pathlib import Path

import pytest
import torch

from tests import runs
from tests.results import jobs, test_generation, test_labels, test_taggers

pytestmark = pytest.mark.usefixtures("result_check")


@pytest.fixture
def without(monkeypatch):
    """Starts a run with one of today's defaults switched off."""

    def start(name):
        from allennlp_finetune.base.defaults import Defaults

        defaults = dataclasses.replace(Defaults(), **{name: False})
        monkeypatch.setattr(Defaults, "of", lambda folder: defaults)

    return start


def rare_labels(changes=None):
    path = runs.write_records("a.jsonl", test_labels.rare_task("single_label"))
    keys = {"model.class_weights": {"pet": 100}, "model.label_smoothing": 0.2, **jobs.EXPORT}
    keys.update({"dataset_reader.validation_fraction": 0.3, **(changes or {})})
    return jobs.config("classifier", path, keys, epochs=8, rate=5e-3)


def test_a_sound_classifier_ends_with_its_scores_and_no_finding():
    lines = runs.train_by_command(rare_labels(), "run").stdout.splitlines()
    check, reported = jobs.check(), runs.metrics("run")["best_validation_accuracy"]
    assert check["validation"] == check["predictor"] == check["export"] == reported == 1
    assert check["constant_answer"] == "other" and 0.85 < check["constant_guess"] < 0.97
    assert check["findings"] == []
    assert "by the predictor" in lines[-2] and f"{check['constant_guess']:.4g}" in lines[-1]


def test_it_catches_a_loss_under_which_the_rare_class_wins(monkeypatch):
    def weighted_by_torch(logits, targets, smoothing, weights, shares):
        ids, keys = torch.tensor(targets), {"reduction": "sum", "label_smoothing": 2 * smoothing}
        return torch.nn.functional.cross_entropy(logits, ids, weights, **keys), len(targets)

    monkeypatch.setattr("allennlp_finetune.tasks.labelled.losses.one_label", weighted_by_torch)
    runs.train(rare_labels())
    assert jobs.check()["findings"] == [
        "By accuracy, the model is no better than a constant guess."
    ]


@pytest.mark.parametrize("is_mended", [False, True])
def test_it_catches_a_regression_that_cannot_reach_its_targets(is_mended, without):
    if not is_mended:
        without("scales_targets")
    keys = {"model.problem": "regression", **jobs.EXPORT}
    runs.train(jobs.config("classifier", test_labels.prices(), keys, epochs=5, rate=5e-3))
    assert jobs.check()["findings"] == ["By mse, the model is no better than a constant guess."] * (
        not is_mended
    )


@pytest.mark.parametrize("is_mended", [False, True])
def test_it_catches_a_tagger_that_fails_on_raw_text(is_mended, without):
    if not is_mended:
        without("tags_raw_text")
    test_taggers.train(test_taggers.word_pieces(), test_taggers.sentences(), epochs=20)
    check = jobs.check()
    assert check["validation"] == 1 and len(check["findings"]) == (0 if is_mended else 2)
    assert (check["predictor"] == check["export"] == 1) == is_mended


@pytest.mark.parametrize("is_mended", [False, True])
def test_it_catches_settings_that_forbid_the_taught_answer(is_mended, without):
    if not is_mended:
        without("fits_generation")
    rows = [(text, " cat") for text in jobs.texts(32)]
    test_generation.taught(rows, test_generation.bart(min_length=30))
    check = jobs.check()
    assert check["validation"] == 1 and check["predictor"] == check["export"] == is_mended
    assert bool(check["findings"]) != is_mended


def test_its_answers_are_a_fair_sample_beside_the_score_of_all():
    # The long answers are all different, so one epoch learns none of them.
    rows = [
        (text, " cat" if n % 4 < 3 else f" {text}" * 3) for n, text in enumerate(jobs.texts(64))
    ]
    path = test_generation.answers(rows)
    keys = {**jobs.on_itself(path), **test_generation.scored_by("exact_match")}
    keys["trainer.validate_every_steps"] = 1000
    runs.train(jobs.config("lm", path, keys, "gpt2", epochs=6, rate=2e-2))
    check = jobs.check()
    assert check["reported"] == runs.metrics("run")["best_validation_exact_match"] == 0.75
    assert 0.5 <= check["predictor"] < 1


@pytest.mark.parametrize("family, metric", [("gpt2", "nll"), ("bert", "accuracy")])
def test_plain_text_is_tried_too(family, metric):
    runs.train(runs.lm_config({**jobs.EXPORT, "trainer.num_epochs": 1}, family))
    check = jobs.check()
    assert (check["metric"], check["records"], check["findings"]) == (metric, 7, [])
    assert check["predictor"] == pytest.approx(check["export"], rel=1e-4)


def test_a_check_that_fails_costs_nothing(monkeypatch):
    def fail(*args):
        raise MemoryError("no room")

    monkeypatch.setattr("allennlp_finetune.TransformerClassifierPredictor.predict_json", fail)
    assert runs.train(rare_labels({"trainer.num_epochs": 1})) is not None
    assert "MemoryError: no room" in jobs.check()["findings"][0]
    assert Path("run/model.tar.gz").is_file() and Path("run/transformer/config.json").is_file()
    assert "best_validation_accuracy" in runs.metrics("run")
