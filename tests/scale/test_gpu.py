"""Whole jobs on a GPU: the machine's own under `make test-gpu`, and else a simulated one."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from allennlp.models import load_archive
from allennlp.predictors import Predictor

from allennlp_finetune.commands.plan import plan_from_file
from allennlp_finetune.modeling import loss
from tests import runs
from tests.training.test_accumulation import SGD, split
from tests.training.test_resume import assert_same_run, eventful, roll_back

pytestmark = [pytest.mark.current, pytest.mark.usefixtures("gpu")]
GPU = {"trainer.type": "finetune", "trainer.cuda_device": 0}
KINDS = ["gpt2", "llama", "bert", "classifier"]


def config_of(kind, changes, **settings):
    if kind == "classifier":
        return runs.classifier_config(changes, **settings)
    return runs.lm_config(changes, kind, **settings)


@pytest.mark.parametrize("kind", KINDS)
def test_fp32_gives_the_weights_that_a_cpu_gives(kind):
    changes = {**SGD, **split(2, 2), "trainer.grad_norm": 0.5}
    runs.train(config_of(kind, changes), "cpu")
    assert next(runs.train(config_of(kind, {**changes, **GPU}), "gpu").parameters()).is_cuda
    assert runs.largest_difference(runs.last_weights("cpu"), runs.last_weights("gpu")) < 1e-4


def test_clipping_inside_fused_adam_gives_the_plain_paths_metrics():
    changes = {**GPU, **split(2, 2), "trainer.grad_norm": 0.1}
    runs.train(runs.lm_config(changes), "fused")
    runs.train(runs.lm_config({**changes, "trainer.speedups": False}), "plain")
    assert runs.metrics("fused") == pytest.approx(runs.metrics("plain"), rel=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", KINDS)
def test_half_precision_follows_fp32_closely_but_not_exactly(kind, precision):
    changes = {**GPU, **SGD, **split(2, 2), "trainer.grad_norm": 0.5}
    for name in ("fp32", precision):
        trainer = runs.build(config_of(kind, {**changes, "trainer.precision": name}), name).trainer
        if name == "fp16":
            trainer._scaler = torch.amp.GradScaler("cuda", 256.0)  # so that no step is skipped
        trainer.train()
    exact, rough = (runs.metrics(f, "metrics_epoch_1.json") for f in ("fp32", precision))
    assert 0 < abs(exact["validation_loss"] - rough["validation_loss"]) < 0.03


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("kind", ["gpt2", "bert", "classifier"])
def test_recovery_is_the_unbroken_run(kind, precision):
    changes = {"trainer.checkpointer.keep_most_recent_by_count": None}
    changes["trainer.validate_every_steps"] = 3
    config = config_of(
        kind, eventful({**GPU, **changes, "trainer.precision": precision}), dropout=0.1
    )
    runs.train(config, "unbroken")
    roll_back("unbroken", "run", "e1_b2")
    runs.train(config, "run", recover=True)
    assert_same_run("run")


@pytest.mark.parametrize(
    "model",
    [{}, {"model.lora": {"r": 2}}, {"model.lora": {"r": 2}, "model.dtype": "bfloat16"}],
    ids=["whole", "lora", "lora on bfloat16"],
)
def test_the_export_the_archive_and_the_predictor(model):
    changes = {**GPU, **model, "trainer.callbacks": [{"type": "export_transformer"}]}
    config = runs.lm_config({**changes, "model.gradient_checkpointing": True}, "llama")
    trained = runs.train(config).eval()
    ids = torch.tensor([[5, 6, 7, 8]], device="cuda")
    expected = trained.transformer(ids).logits
    archive = load_archive("run/model.tar.gz", cuda_device=0)
    exported = transformers.AutoModelForCausalLM.from_pretrained("run/transformer").cuda()
    tolerance = 0.05 if "model.dtype" in model else 1e-5
    for opened in (archive.model.transformer, exported):
        torch.testing.assert_close(opened(ids).logits, expected, atol=tolerance, rtol=0)
    predictor = Predictor.from_archive(archive)
    assert predictor.predict("the a cat")["perplexity"] > 1
    sampled = [predictor.predict(prompt="the", temperature=1.0, seed=3) for _ in range(2)]
    assert sampled[0] == sampled[1] and sampled[0]["token_ids"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_fused_loss_in_several_chunks_against_torch(dtype, monkeypatch):
    monkeypatch.setattr(loss, "GPU_CHUNK_LOGITS", 100 * 5000)
    hidden = torch.randn(256, 64, device="cuda", requires_grad=True)
    weight = (torch.randn(5000, 64, device="cuda") / 8).requires_grad_()
    targets = torch.randint(5000, (256,), device="cuda")
    logits = hidden.double() @ weight.double().T
    exact = torch.nn.functional.cross_entropy(
        logits, targets, reduction="sum", label_smoothing=0.1 * 5000 / 4999
    )
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        found = loss.sums_from_hidden(hidden, weight, None, targets, 0.1).loss
    pairs = zip(
        *([value, *torch.autograd.grad(value, [hidden, weight])] for value in (found, exact))
    )
    for ours, theirs in pairs:
        assert (ours - theirs).norm() / theirs.norm() < 8 * torch.finfo(dtype).eps


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")
def test_the_real_command_and_plan_take_the_gpu_unasked():
    config = runs.lm_config({"trainer.cuda_device": ..., "trainer.precision": "bf16"})
    runs.train_by_command(config, "run", fresh=True)
    assert json.loads(Path("run/metrics.json").read_text())["peak_gpu_0_memory_MB"] > 0
    assert plan_from_file("run.json")["memory_bytes"]["activations"] > 0
