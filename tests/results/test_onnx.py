"""Exports in ONNX, against transformers and the predictor."""

import re
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
import transformers
from allennlp.common.checks import ConfigurationError

import allennlp_finetune as plugin
from allennlp_finetune.exporting import onnx_graph, onnx_model
from allennlp_finetune.host.callbacks import export
from tests import runs, tiny
from tests.tasks import labelled


@pytest.fixture(autouse=True)
def no_rehearsal(monkeypatch, request):
    """It converts the model once more."""
    if "refused" not in request.node.name:
        monkeypatch.setattr(export, "rehearse", lambda *_: None)


def config(task, family="bert", precision="fp32", changes=None, **keys):
    callbacks = [{"type": "export_transformer", "onnx": precision}]
    return labelled.config(
        task, {"trainer.callbacks": callbacks, **(changes or {})}, family, **keys
    )


def example(folder="run/transformer"):
    return re.findall(r"```python\n(.*?)\n```", Path(folder, "README.md").read_text(), re.DOTALL)[1]


@pytest.mark.parametrize(
    "task, family, changes",
    [
        ("pairs", "bert", {"model.pooling": "mean"}),
        ("regression", "roberta", {"model.pooling": "mean", "model.lora": {"r": 2}}),
        ("multi_label", "distilbert", {}),
        ("tagger", "deberta-v2", {"dataset_reader.max_length": 12}),
        ("tagger", "modernbert", {}),
    ],
)
def test_it_agrees_for_any_batch_and_its_example_gives_the_predictors_answers(
    task, family, changes
):
    run = plugin.train(
        config(task, family, changes=changes, layers=1 + (family == "modernbert")), "run"
    )
    kind = "Token" if task == "tagger" else "Sequence"
    model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(
        "run/transformer"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/transformer")
    session = onnxruntime.InferenceSession("run/transformer/onnx/model.onnx")
    for count, longest in [(1, 3), (6, 14)]:
        texts = [tiny.sentences(count, longest=longest, shortest=1)] * (1 + (task == "pairs"))
        batch = tokenizer(*texts, padding=True, return_tensors="pt")
        found = torch.tensor(session.run(None, {k: v.numpy() for k, v in batch.items()})[0])
        real = batch["attention_mask"].bool() if task == "tagger" else ...
        torch.testing.assert_close(found[real], model(**batch).logits[real], atol=1e-4, rtol=0)
    assert b"site-packages" not in Path("run/transformer/onnx/model.onnx").read_bytes()
    exec(example(), names := {})
    for text in tiny.sentences(8):
        texts = [text, "a cat"][: 1 + (task == "pairs")]
        (output,) = run.predict([dict(zip(("text", "more"), texts))])
        expected = output["entities" if task == "tagger" else "label"]
        assert names["predict"](*texts) == (
            pytest.approx(expected, abs=1e-4) if task == "regression" else expected
        )


def int8_layers(folder="run/transformer"):
    graph = onnx.load(f"{folder}/onnx/model_int8.onnx").graph
    weights = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
    return [weights[node.input[1]] for node in graph.node if node.op_type == "MatMulInteger"]


def test_int8_is_safe_without_vnni_and_its_example_needs_no_torch():
    run = plugin.train(labelled.config("single_label", {"model.pooling": "mean"}), "run")
    runs.command("export-transformer", "run", "out", "--onnx", "int8")
    assert [path.name for path in Path("out/onnx").iterdir()] == ["model_int8.onnx"]
    layers = int8_layers("out")
    assert len(layers) == 12 and max(abs(one.astype(int)).max() for one in layers) <= 64
    without = "import sys; sys.modules.update(torch=None, transformers=None)\n"
    done = subprocess.run([sys.executable, "-c", without + example("out")], capture_output=True)
    assert done.stdout.decode().strip() == run.predict("Your text")[0]["label"], done.stderr


@pytest.mark.parametrize(
    "scores, files", [([0.9, 0.88, 0.89], "model_int8"), ([0.9] + [0.88] * 3, "model")]
)
def test_what_int8_would_harm_stays_in_fp32(scores, files, monkeypatch):
    left = iter(scores)
    monkeypatch.setattr(onnx_model, "score_of", lambda _: next(left))
    plugin.train(config("single_label", precision="int8", layers=1), "run")
    assert [path.stem for path in Path("run/transformer/onnx").iterdir()] == [files]
    assert f"onnx/{files}.onnx" in example() and (files == "model" or len(int8_layers()) == 5)


def test_what_cannot_convert_is_refused_before_training(monkeypatch):
    callbacks = {"trainer.callbacks": [{"type": "export_transformer", "onnx": "int8"}]}
    with pytest.raises(ConfigurationError, match="only for transformer_classifier"):
        runs.build(runs.lm_config(callbacks), "lm")
    forward = onnx_graph._Logits.forward

    def of_one_length(own, input_ids, attention_mask, token_type_ids=None):
        slip = (input_ids.size(1) - 7) * int(torch.compiler.is_exporting())
        return forward(own, input_ids, attention_mask, token_type_ids) + slip

    monkeypatch.setattr(onnx_graph._Logits, "forward", of_one_length)
    with pytest.raises(ConfigurationError, match="a distilbert model does not convert.*differ"):
        runs.build(config("single_label", "distilbert", layers=1))
