"""Tiny encoder-decoder checkpoints, with tokenizers that frame a text as their families' do."""

import functools
import io
import json
import os
from pathlib import Path

import sentencepiece
import torch
import transformers
from tokenizers import processors

from tests import runs, tiny

PAD, END, START = 0, 1, 2
FAMILIES = ["t5", "flan", "mt5", "bart", "marian", "pegasus", "mbart", "m2m_100"]


def fast_tokenizer(frame):
    specials = {"<pad>": PAD, "</s>": END, "<s>": START, "<de>": 3}
    backend = tiny.byte_level_backend(tiny.WORDS, {"<|endoftext|>": 4})
    described = json.loads(backend.to_str())
    vocabulary = described["model"]["vocab"]
    for token in [token for token, number in vocabulary.items() if number < 4]:
        vocabulary[token] = len(vocabulary) + vocabulary[token]
    described["model"]["vocab"] = {**vocabulary, **specials}
    backend = type(backend).from_str(json.dumps(described))
    backend.post_processor = processors.TemplateProcessing(
        single=frame, special_tokens=list(specials.items())
    )
    names = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, additional_special_tokens=["<de>"], **names
    )


def marian_tokenizer(path):
    """Written in Python, and with other pieces for the target than for the source."""
    vocabulary = dict.fromkeys(["<pad>", "</s>", "<s>", "<unk>"])
    for side, kind in (("source", "word"), ("target", "char")):
        written = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(tiny.sentences(200)),
            model_writer=written,
            model_type=kind,
            vocab_size=22 if kind == "word" else 40,
            hard_vocab_limit=False,
            minloglevel=2,
        )
        (path / f"{side}.spm").write_bytes(written.getvalue())
        pieces = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
        vocabulary.update(dict.fromkeys(pieces.id_to_piece(list(range(len(pieces))))))
    (path / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(vocabulary)}))
    files = (str(path / name) for name in ("source.spm", "target.spm", "vocab.json"))
    return transformers.MarianTokenizer(*files)


def folder(family, dropout=0.0):
    return _folder(family, dropout)


@functools.lru_cache(maxsize=None)
def _folder(family, dropout):
    path = Path(os.environ["ALLENNLP_CACHE_ROOT"], "pairs", f"{family}-{dropout}")
    path.mkdir(parents=True)
    frame = {"bart": "<s> $A </s>", "mbart": "$A </s> <de>", "m2m_100": "<de> $A </s>"}
    tokenizer = (
        marian_tokenizer(path)
        if family == "marian"
        else fast_tokenizer(frame.get(family, "$A </s>"))
    )
    keys = {"pad_token_id": PAD, "eos_token_id": END, "bos_token_id": START, "dropout": dropout}
    keys.update(vocab_size=len(tokenizer))
    if family in frame:
        keys.update(decoder_start_token_id=END)
    if family in ("bart", "mbart"):
        keys.update(forced_eos_token_id=END)
    if family == "flan":
        keys.update(tie_word_embeddings=False, feed_forward_proj="gated-gelu")
    model = tiny.model("t5" if family == "flan" else family, **keys)
    generator = torch.Generator().manual_seed(0)
    if family in ("flan", "mt5"):
        table = torch.randn(model.shared.weight.shape, generator=generator)
        model.lm_head.weight = torch.nn.Parameter(0.3 * table)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(0, 0.3, generator=generator)
    if family == "bart":
        model.generation_config.forced_bos_token_id = START
    model.save_pretrained(str(path))
    tokenizer.save_pretrained(str(path))
    return str(path)


def records(count, seed=0, trained=0):
    """The completion is the end of the prompt."""
    texts = tiny.other_sentences(count, trained, seed, shortest=2, longest=9)
    return [
        {"prompt": text, "completion": " ".join(text.split()[-1 - index % 4 :])}
        for index, text in enumerate(texts)
    ]


def config(changes=None, family="t5", rows=16, dropout=0.0):
    name = folder(family, dropout)
    own = {
        "dataset_reader": {"type": "transformer_lm", "model_name": name},
        "model.model_name": name,
        "train_data_path": runs.write_records("train.jsonl", records(rows)),
        "validation_data_path": runs.write_records("valid.jsonl", records(7, 1, rows)),
    }
    return runs.changed(runs.lm_config(own), changes or {})
