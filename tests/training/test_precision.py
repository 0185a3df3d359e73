"""bf16 on a CPU: what 'auto' chooses, and the tuned path against transformers under autocast."""

import re
from pathlib import Path

import pytest
import torch
from allennlp.commands.evaluate import evaluate_from_archive
from torch import nn

from allennlp_finetune.backbone.speedups import attention, linear
from tests import runs, tiny
from tests.freezing.test_cache import FIXED, STAGED, run_counting
from tests.tasks import labelled
from tests.training.test_resume import assert_same_run, eventful, roll_back

AUTO = {"trainer.precision": "auto"}
LSTM = {"type": "lstm", "input_size": 16, "hidden_size": 8}


@pytest.fixture(autouse=True)
def native(monkeypatch):
    """As on a processor with bf16, and with every layer large enough for the tuned path."""
    monkeypatch.setattr(linear, "has_native_bf16", lambda: True)
    monkeypatch.setattr(linear, "FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(linear, "FEWEST_ROWS", 2)


@pytest.mark.parametrize(
    "is_native, changes, expected",
    [(True, {}, "bf16"), (False, {}, "fp32"), (True, {"model.dtype": "float16"}, "fp32")],
)
def test_auto_follows_the_processor(is_native, changes, expected, monkeypatch, caplog):
    monkeypatch.setattr(linear, "has_native_bf16", lambda: is_native)
    trainer = runs.build(runs.lm_config({**AUTO, **changes})).trainer
    assert trainer.loop.stepper.precision == expected and f"in {expected}" in caplog.text


@pytest.mark.parametrize("kind", ["lm", "single_label", "tagger"])
def test_under_auto_the_reported_score_is_the_archives(kind):
    changes = {**STAGED, **AUTO} if kind != "lm" else AUTO
    config = runs.lm_config(changes) if kind == "lm" else labelled.config(kind, changes)
    runs.train(config)
    runs.train(runs.changed(config, {"trainer.precision": "fp32"}), "full")
    assert 0 < runs.largest_difference(runs.weights("run"), runs.weights("full")) < 0.2
    assert {weight.dtype for weight in runs.weights("run").values()} == {torch.float32}
    scored = evaluate_from_archive("run", config["validation_data_path"])
    assert scored["loss"] == pytest.approx(runs.metrics("run")["best_validation_loss"], rel=1e-6)


def test_under_auto_validation_is_served_by_the_cache_too():
    config = labelled.config("single_label", {**FIXED, **AUTO}, layers=3)
    passes = run_counting(config, "cached")
    assert passes[0] == 0 < passes[2]


@pytest.mark.parametrize("encoder", [{"type": "pass_through", "input_dim": 16}, LSTM])
def test_allennlps_own_losses_train_in_bf16(encoder):
    Path("tagged.txt").write_text("".join(f"{one}###A the###B\n" for one in tiny.WORDS))
    words = {"type": "pretrained_transformer_mismatched", "model_name": tiny.folder("bert")}
    embedder = {"token_embedders": {"tokens": dict(words)}}
    config = {
        "dataset_reader": {"type": "sequence_tagging", "token_indexers": {"tokens": words}},
        "train_data_path": "tagged.txt",
        "model": {"type": "simple_tagger", "text_field_embedder": embedder, "encoder": encoder},
        "data_loader": {"batch_size": 8},
        "trainer": {"type": "finetune", "num_epochs": 2, "optimizer": "adam"},
    }
    losses = []
    for precision in ("fp32", "auto"):
        runs.train(runs.changed(config, {"trainer.precision": precision}), precision)
        losses.append(runs.metrics(precision)["training_loss"])
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.02)


@pytest.mark.parametrize("kind", ["lora", "cached"])
def test_recovery_is_exact_and_says_when_the_precision_changes(kind, monkeypatch, caplog):
    changes = eventful({**AUTO, "trainer.checkpointer.keep_most_recent_by_count": None})
    if kind == "lora":
        config = runs.lm_config({**changes, "model.lora": {"r": 2}}, "llama", dropout=0.1)
    else:
        changes.update({"trainer.cache_frozen": True, "trainer.optimizer.embeddings_lr": 0.0})
        config = labelled.config("single_label", changes, dropout=0.1)
    runs.train(config, "unbroken")
    assert ("Cached the output" in caplog.text) == (kind == "cached")
    for folder in ("run", "elsewhere"):
        roll_back("unbroken", folder, "e1_b2")
    runs.train(config, "run", recover=True)
    assert_same_run("run")
    monkeypatch.setattr(linear, "has_native_bf16", lambda: False)
    caplog.clear()
    runs.train(config, "elsewhere", recover=True)
    assert re.search("WARNING.*bf16.*fp32", caplog.text)


def test_the_frozen_cache_is_half_the_size(tmp_path):
    sizes = []
    for precision in ("fp32", "bf16"):
        changes = {"trainer.precision": precision, "trainer.cache_frozen": f"cache_{precision}"}
        runs.train(labelled.config("single_label", {**STAGED, **changes}), precision)
        sizes.append(max(one.stat().st_size for one in tmp_path.glob(f"cache_{precision}/*")))
    assert sizes[1] / sizes[0] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_gradient_is_as_near_the_exact_one_as_transformers_own(family):
    records = torch.randint(1, 300, (4, 48))
    lengths = torch.tensor([48, 30, 20, 7])[:, None]
    mask = torch.arange(48) < lengths

    def gradient(model, loss):
        return torch.cat([one.flatten() for one in torch.autograd.grad(loss, model.parameters())])

    plain, labels = tiny.model(family).eval(), records.masked_fill(~mask, -100)
    exact = gradient(plain, plain(records, attention_mask=mask, labels=labels).loss)
    ours = tiny.language_model(family).eval()
    with torch.autocast("cpu", torch.bfloat16):
        losses = (
            ours(records, mask)["loss"],
            plain(records, attention_mask=mask, labels=labels).loss,
        )
    errors = [(gradient(*pair) - exact).norm() for pair in zip((ours, plain), losses)]
    assert 0 < errors[0] < 1.1 * errors[1]


def test_a_frozen_weight_is_cast_once_and_again_when_it_changes():
    layer, values = nn.Linear(4, 4).requires_grad_(False), torch.randn(3, 4, requires_grad=True)

    def run():
        with torch.autocast("cpu", torch.bfloat16), linear.onednn_products(layer, True):
            result = layer(values)
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(result, layer(values))
        return result.grad_fn.saved_tensors[1]

    first = run()
    assert run().data_ptr() == first.data_ptr()
    layer.weight.mul_(2)
    assert run().data_ptr() != first.data_ptr()


@pytest.mark.parametrize("kind", ["single_label", "tagger"])
def test_without_dropout_short_rows_get_our_attention_and_the_usual_gradient(kind, monkeypatch):
    calls, attend = [], attention.attend
    monkeypatch.setattr(attention, "attend", lambda *args: calls.append(1) or attend(*args))
    rates = {"hidden_dropout_prob": 0.5, "attention_probs_dropout_prob": 0.5}
    model, batch = labelled.model_and_batch(kind, dropout=False, config_overrides=rates)

    def gradient():
        found = torch.autograd.grad(model(**batch)["loss"], model.parameters(), allow_unused=True)
        return torch.cat([one.flatten() for one in found if one is not None])

    exact = gradient()
    assert not calls and model.transformer.config.hidden_dropout_prob == 0.5
    with torch.autocast("cpu", torch.bfloat16):
        assert (gradient() - exact).norm() < 0.03 * exact.norm() and calls
