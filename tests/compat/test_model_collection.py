"""allennlp-models, which `make test` installs off the path."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests import forking, runs, tiny

FOLDER = Path(sys.prefix, "allennlp-models")
PATH = os.pathsep.join([str(FOLDER), os.environ["PYTHONPATH"]])
pytestmark = [
    pytest.mark.skipif(not FOLDER.is_dir(), reason="run `make .venv/allennlp-models`"),
]


def test_it_imports_whole_and_a_crf_tagger_trains():
    lines = [" ".join(f"{word}###{len(word)}" for word in s.split()) for s in tiny.sentences(16)]
    transformer = {"type": "pretrained_transformer_mismatched", "model_name": tiny.folder("bert")}
    changes = {
        "dataset_reader": {"type": "sequence_tagging", "token_indexers": {"tokens": transformer}},
        "train_data_path": runs.write_lines("tagged.txt", lines),
        "validation_data_path": "tagged.txt",
        "model": {
            "type": "crf_tagger",
            "text_field_embedder": {"token_embedders": {"tokens": transformer}},
            "encoder": {"type": "lstm", "input_size": 16, "hidden_size": 8},
        },
    }
    environment = {**os.environ, "PYTHONPATH": PATH}
    result = runs.train_by_command(
        runs.classifier_config(changes), "run", env=environment, has_plugin=False
    )
    assert "Plugin allennlp_models available" in result.stderr
    first = json.loads(Path("run/metrics_epoch_0.json").read_text())
    assert runs.metrics("run")["validation_loss"] < first["validation_loss"]


def test_srl_and_trees_are_read_and_bart_decodes_with_its_cache():
    Path("bert").mkdir()
    runs.write_lines("bert/vocab.txt", "[PAD] [UNK] [CLS] [SEP] [MASK] cat ##s ran".split())
    runs.write_lines("trees.txt", ["(S (NP (NN cats)) (VP (VBD ran)))"])
    program = f"""
import nltk, torch, transformers
from allennlp.data import Token, Vocabulary
from allennlp_models.generation import Bart
from allennlp_models.structured_prediction import PennTreeBankConstituencySpanDatasetReader
from allennlp_models.structured_prediction import SrlReader

transformers.BertTokenizer.from_pretrained("bert").save_pretrained("export")
for name in ("bert", "export"):
    reader = SrlReader(token_indexers=dict(), bert_model_name=name)
    instance = reader.text_to_instance([Token("cats"), Token("ran")], [0, 1])
    assert [token.text_id for token in instance["tokens"]] == [2, 5, 6, 7, 3]

allowed = list(nltk.data.path)
(tree,) = PennTreeBankConstituencySpanDatasetReader().read("trees.txt")
assert [token.text for token in tree["tokens"]] == ["cats", "ran"] and nltk.data.path == allowed

model = Bart({tiny.folder("bart")!r}, Vocabulary()).eval()
source, steps = torch.tensor([[5, 6, 7]]), torch.tensor([[2, 9, 8]])
state = dict(input_ids=source, input_mask=source > 0)
for step in range(3):
    found, state = model.take_step(steps[:, step], state, step)
expected = model.bart(source, decoder_input_ids=steps).logits[:, -1].log_softmax(-1)
torch.testing.assert_close(found, expected)
"""
    result = forking.python("-c", program, env={**os.environ, "PYTHONPATH": PATH})
    assert result.returncode == 0, result.stderr[-2000:]
