"""BLEU of t5-small on the E2E NLG challenge: `allennlp train` beside the Seq2SeqTrainer.

Both make one pass over dev.csv in the same batches, and are scored on the first prompts of test.csv
with all their references. Only the draws of their dropout differ.
"""

import argparse
import csv
import itertools
import json
import random
import tempfile
from pathlib import Path

import sacrebleu
import torch
import transformers
from allennlp.commands.train import train_model
from allennlp.common import Params

import allennlp_finetune  # noqa: F401
from benchmarks.tasks import seed_keys

MODEL = "google-t5/t5-small"
PROMPTS, BATCH_SIZE, NEW_TOKENS = 200, 16, 96
RATE, WEIGHT_DECAY, SMOOTHING = 1e-3, 0.01, 0.1
Pair = tuple[str, str]


def _read(path: Path) -> list[Pair]:
    with open(path, encoding="utf-8", newline="") as file:
        return [(row["mr"], row["ref"]) for row in csv.DictReader(file)]


def _write(path: Path, pairs: list[Pair]) -> str:
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("mr", "ref"), *pairs])
    return str(path)


def plain_bleu(folder: Path, test: list[Pair]) -> float:
    """With transformers and sacrebleu alone."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts, outputs = list(dict(test)), []
    for start in range(0, len(prompts), 25):
        inputs = tokenizer(prompts[start : start + 25], padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS)
        outputs += tokenizer.batch_decode(ids, skip_special_tokens=True)
    references = ([ref for mr, ref in test if mr == prompt] for prompt in prompts)
    return sacrebleu.corpus_bleu(outputs, list(itertools.zip_longest(*references))).score


def ours(
    train: list[Pair], test: list[Pair], args: argparse.Namespace, folder: Path
) -> dict[str, float]:
    names = {"type": "transformer_lm", "model_name": MODEL}
    base = {"type": "adamw", "lr": RATE, "weight_decay": WEIGHT_DECAY}
    scores = {"metrics": ["bleu"], "max_records": PROMPTS, "max_new_tokens": NEW_TOKENS}
    config = {
        **seed_keys(args.seed),
        "dataset_reader": {**names, "prompt_key": "mr", "completion_key": "ref"},
        "train_data_path": _write(folder / "train.csv", train),
        "validation_data_path": _write(folder / "test.csv", test),
        "model": {
            **names,
            "label_smoothing": SMOOTHING,
            "config_overrides": {"dropout_rate": args.dropout},
        },
        "data_loader": {"batch_size": BATCH_SIZE},
        "trainer": {
            "type": "finetune",
            "num_epochs": 1,  # so the test data chooses nothing
            "grad_norm": 1.0,
            "validation_metric": "+bleu",
            "optimizer": {"type": "transformer", "base": base, "no_decay": True},
            "learning_rate_scheduler": {"type": "cosine_annealing"},
            "callbacks": [{"type": "generation_metrics", **scores}, {"type": "export_transformer"}],
        },
    }
    train_model(Params(config), folder / "run")
    reported = json.loads((folder / "run" / "metrics.json").read_text())["validation_bleu"]
    return {"reported": reported, "of the export": plain_bleu(folder / "run" / "transformer", test)}


class _InOrder(transformers.Seq2SeqTrainer):
    def _get_train_sampler(self, *args: object) -> torch.utils.data.Sampler:
        return torch.utils.data.SequentialSampler(self.train_dataset)


def baseline(
    train: list[Pair], test: list[Pair], args: argparse.Namespace, folder: Path
) -> dict[str, float]:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL, dropout_rate=args.dropout)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    arguments = transformers.Seq2SeqTrainingArguments(
        str(folder),
        seed=args.seed,
        num_train_epochs=1,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=RATE,
        weight_decay=WEIGHT_DECAY,
        lr_scheduler_type="cosine",
        label_smoothing_factor=SMOOTHING,
        save_strategy="no",
        report_to="none",
    )
    trainer = _InOrder(
        model,
        arguments,
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, model),
        train_dataset=[dict(tokenizer(mr, text_target=ref)) for mr, ref in train],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    return {"bleu": plain_bleu(folder, test)}


def main() -> None:
    trainers = {"ours": ours, "Seq2SeqTrainer": baseline}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds dev.csv and test.csv")
    parser.add_argument("--only", nargs="+", choices=trainers, default=list(trainers))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--dropout", type=float, default=0.1, help="0 takes chance out of it")
    args = parser.parse_args()
    train, test = _read(args.data / "dev.csv"), _read(args.data / "test.csv")
    random.Random(args.seed).shuffle(train)
    scored = set(list(dict(test))[:PROMPTS])
    test = [pair for pair in test if pair[0] in scored]
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            print(name, trainers[name](train, test, args, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
