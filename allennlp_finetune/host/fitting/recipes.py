"""The config that `fit` writes for each task, and the lines in which it says why."""

import itertools
import math
import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Optional

from allennlp.common import Params
from allennlp.common.util import JsonDict
from allennlp.data import DatasetReader
from transformers import PretrainedConfig

from allennlp_finetune.backbone import mean_pooling
from allennlp_finetune.backbone.heads import CLASSIFIER, labels_of_checkpoint
from allennlp_finetune.data.cached_reader import CachedReader
from allennlp_finetune.data.files import find_files
from allennlp_finetune.data.splitting import spread_places
from allennlp_finetune.host.callbacks.fold_trials import ENOUGH_ROWS
from allennlp_finetune.host.fitting.budget import Budget, lowered_cost
from allennlp_finetune.tasks.labelled.annotation import are_measurements
from allennlp_finetune.tasks.labelled.reader import LabelledReader
from allennlp_finetune.tasks.labelled.solving import FOLDS

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
#: Each task's component, and its model.
USUAL = {
    "classify": ("transformer_classifier", _ENCODER),
    "tag": ("transformer_tagger", _ENCODER),
    "generate": ("transformer_lm", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "prefer": ("transformer_preference", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "adapt": ("transformer_lm", "distilbert/distilgpt2"),
}
_BATCH, _EPOCHS, _STEPS_AN_EPOCH = 16, 2, 40
_MOST_EPOCHS, _ENOUGH_STEPS, _MANY_ROWS_A_LABEL = 3, 300, 50
# With fewer rows, a tenth of them could not tell whether training the blocks helps.
_FEW_ROWS, _FEW_ROWS_A_LABEL, _SHORT_TEXT = 500, 10, 300
_MOST_VALIDATED, _MOST_MEASURED = 3000, 300
# With fewer validation rows, the best of several validations would be the luckiest.
_FEWEST_TO_CHOOSE_BY = 300
_BYTES_A_TOKEN, _FEWEST_STEPS, _PAIRS = 4, 4, 8
_FOUND = {"generate": "answers to learn", "adapt": "plain text", "prefer": "pairs of answers"}


@dataclass
class Recipe:
    """`reader` has all of its keys, the user's too."""

    task: str
    reader: JsonDict
    pretrained: PretrainedConfig
    train: str
    validation: Optional[str]
    test: Optional[str]
    budget: Optional[Budget]
    said: list[str] = field(default_factory=list)

    def config(self) -> JsonDict:
        reader = DatasetReader.from_params(Params(dict(self.reader)))
        assert isinstance(reader, CachedReader)
        own = self._labelled(reader) if isinstance(reader, LabelledReader) else self._lm(reader)
        shared = {key: self.reader[key] for key in ("type", "model_name")}
        own["trainer"] = {"type": "finetune", "precision": "auto", **own["trainer"]}
        own["trainer"]["callbacks"].append({"type": "export_transformer"})
        test = {"test_data_path": self.test, "evaluate_on_test": True} if self.test else {}
        return {"dataset_reader": self.reader, **own, **test, "model": shared | own["model"]}

    def _paths(self, fraction: float) -> JsonDict:
        if self.validation is not None:
            return {"train_data_path": self.train, "validation_data_path": self.validation}
        fraction = self.reader.setdefault("validation_fraction", float(f"{fraction:.2g}"))
        self.said.append(f"It validates on {100 * fraction:.2g}% of the data.")
        sides = f"{self.train}#train", f"{self.train}#validation"
        return dict(zip(("train_data_path", "validation_data_path"), sides))

    def _head_keys(self, labels: Counter[str], rows: int, has_several: bool) -> JsonDict:
        keys: JsonDict = {}
        if self.task == "tag":
            self.said.append(f"Found {rows:,} tagged texts.")
            return keys
        what = (
            f"{len(labels):,} label{'s' * (len(labels) != 1)}" + ", several to a row" * has_several
        )
        if not has_several and are_measurements(labels):
            keys["problem"], what = "regression", "a number each"
        self.said.append(f"Found {rows:,} rows with {what}.")
        is_new = labels_of_checkpoint(self.pretrained, CLASSIFIER) is None
        if is_new and self.pretrained.model_type in mean_pooling.FAMILIES:
            keys["pooling"] = "mean"
        return keys

    def _length(self, rows: int, has_few: bool, has_much_to_learn: bool) -> JsonDict:
        if has_few and self.task == "classify":
            return {"num_epochs": _EPOCHS, "min_steps_per_epoch": _STEPS_AN_EPOCH // 2}
        epochs = _EPOCHS
        if has_much_to_learn and self.task == "classify":
            epochs = max(epochs, min(_MOST_EPOCHS, math.ceil(_ENOUGH_STEPS * _BATCH / rows)))
        return {"num_epochs": epochs, "min_steps_per_epoch": _STEPS_AN_EPOCH}

    def _labelled(self, reader: LabelledReader) -> JsonDict:
        records = [one.fields for one in reader.records(self.train)]
        answers = [one.get("labels") or () for one in records]
        labels, rows = Counter(itertools.chain.from_iterable(answers)), len(records)
        model = self._head_keys(labels, rows, any(len(one) > 1 for one in answers))
        rows_a_label = rows / max(1, len(labels) * ("problem" not in model))
        is_small = rows < _FEW_ROWS or rows_a_label < _FEW_ROWS_A_LABEL
        if self.task == "tag":  # the trials would take too long on whole documents
            texts = (text for one in records for text in reader.encoder.texts_of(one))
            is_small = rows < _FEW_ROWS and sum(map(len, texts)) <= _SHORT_TEXT * rows
        has_own_split = self.validation is not None or "validation_fraction" in self.reader
        has_few = is_small and not has_own_split
        # With few rows of each label, a block more or a third epoch gains nothing.
        has_much_to_learn = self.task == "tag" or rows_a_label >= _MANY_ROWS_A_LABEL
        fraction = min(0.1, _MOST_VALIDATED / max(1, rows))
        paths = {"train_data_path": self.train} if has_few else self._paths(fraction)
        validated = self._count(reader, self.validation) or fraction * rows * (not has_few)
        length = self._length(rows, has_few, has_much_to_learn)
        limits = self._within_budget(reader, records, validated, length)

        optimizer = {"type": "transformer", "base": {"type": "adamw", "lr": 1e-3}, "no_decay": True}
        trainer: JsonDict = {"optimizer": optimizer}
        if limits is None:
            self.said.append("It solves the head on frozen features. There is no time for more.")
            callbacks = [{"type": "solve_head", "patience": 0}]
        else:
            self.said.append("It solves the head, then trains the upper blocks if that helps.")
            model.update({} if "problem" in model else {"label_smoothing": 0.1})
            model.update({"dropout": False} if self.task == "classify" else {})
            frozen = 0.34 if has_much_to_learn else 0.5
            optimizer.update(encoder_lr=3e-4, embeddings_lr=0.0, layer_fix_ratio=frozen)
            schedule = {"type": "cosine_annealing", "warmup_ratio": 0.1}
            trainer.update(limits, grad_norm=1.0, cache_frozen=True)
            trainer["learning_rate_scheduler"] = schedule
            by_folds = [{"type": "solve_head", "cross_validate": True}]
            callbacks = by_folds if has_few else self._by_validation(trainer, rows, validated)
        if has_few:
            self.said.append("With so few rows, it scores by cross-validation and uses them all.")
        trainer["callbacks"] = callbacks + [{"type": "calibrate"}] * (not has_few)
        sampler = {"type": "bucket", "batch_size": _BATCH, "padding_noise": 0.02}
        whole = {**sampler, "batch_size": 4 * _BATCH, "padding_noise": 0}
        loaders = {"data_loader": sampler, "validation_data_loader": whole}
        loaders = {key: {"batch_sampler": one} for key, one in loaders.items()}
        return {**paths, "model": model, **loaders, "trainer": trainer}

    @staticmethod
    def _by_validation(trainer: JsonDict, rows: int, validated: float) -> list[JsonDict]:
        """The callbacks that find out whether the steps pay. It may add to `trainer`."""
        # Past that, to ask after one epoch whether to go on costs about what going on does.
        if not _FEWEST_TO_CHOOSE_BY <= validated < 0.75 * rows:
            last = {"validation_start": trainer["num_epochs"] - 1}
            return [{"type": "solve_head"}, {"type": "should_validate_callback", **last}]
        if validated > rows / 8:
            return [{"type": "solve_head", "patience": 1}]
        # Such validations are cheap, and too noisy for one of them to end the run.
        trainer["validate_every_steps"] = math.ceil(rows / _BATCH / 2)
        return [{"type": "solve_head", "patience": 3}]

    @staticmethod
    def _count(reader: LabelledReader, path: Optional[str]) -> int:
        return 0 if path is None else sum(1 for _ in reader.records(path))

    def _within_budget(
        self,
        reader: LabelledReader,
        records: list[JsonDict],
        validated: float,
        limits: JsonDict,
    ) -> Optional[JsonDict]:
        if self.budget is None or not records:
            return limits
        sample = (records[place] for place in spread_places(len(records), _MOST_MEASURED))
        texts = (" ".join(reader.encoder.texts_of(one)) for one in sample)
        length = statistics.fmean(
            len(reader.tokenizer.encode(text, verbose=False)) for text in texts
        )
        rows = lowered_cost() * len(records) + validated + self._count(reader, self.test)
        budget = self.budget.after(length * rows, "one pass over the data")
        epoch = max(limits["min_steps_per_epoch"], len(records) / _BATCH)
        # At most two thirds of the blocks train, and the rest is cached.
        steps = budget.steps(length * (2 * _BATCH + 2 * validated / epoch))
        steps -= math.ceil(validated / (2 * _BATCH))
        if not validated:  # each fold that is tried takes the steps again
            steps //= 1 + min(FOLDS, math.ceil(ENOUGH_ROWS * FOLDS / len(records)))
        if steps < max(_STEPS_AN_EPOCH, epoch / 3):
            return None
        return {**limits, "max_steps": steps} if steps < limits["num_epochs"] * epoch else limits

    def _tokens_in(self, path: Optional[str]) -> float:
        files = [] if path is None else find_files(path)
        return sum(file.stat().st_size for file in files) / _BYTES_A_TOKEN

    def _lm(self, reader: CachedReader) -> JsonDict:
        writes, tokens = self.task != "adapt", max(1.0, self._tokens_in(self.train))
        has_encoder, has_pairs = self.pretrained.is_encoder_decoder, self.task == "prefer"
        length = self.reader.setdefault(
            "max_length", min(reader.max_length, 512 if writes else 256)
        )
        if self.task == "generate" and not has_encoder:
            self.reader.setdefault("packing", True)
        rows = _BATCH if has_encoder else _PAIRS if has_pairs else max(1, 1024 // length)
        limits = {"num_epochs": 2 if self.task == "generate" else 1}
        self.said.append(f"Found {_FOUND[self.task]}, about {tokens:,.0f} tokens.")
        fraction, a_step = min(0.1, 50_000 / tokens), 3 * 1024
        if self.budget is not None and has_pairs:
            # The starting model scores all pairs, and a step's length follows from theirs.
            pairs = max(1, sum(1 for _ in reader.records(self.train)))
            self.budget = self.budget.after(
                tokens + self._tokens_in(self.validation), "one pass over the data"
            )
            a_step = math.ceil(3 * _PAIRS * tokens / pairs)
        if self.budget is not None:
            # Its two validations take a sixth of the time, where the split is ours to choose.
            affordable = self.budget.seconds / self.budget.token_seconds / 12
            fraction = min(fraction, max(affordable, 2000) / tokens)
            scored = 2 * (self._tokens_in(self.validation) or fraction * tokens)
            budget = self.budget.after(
                scored + self._tokens_in(self.test) + _FEWEST_STEPS * a_step,
                f"a run of {_FEWEST_STEPS} steps",
            )
            limits["max_steps"] = _FEWEST_STEPS + budget.steps(a_step)
            self.said.append(f"There is time for up to {limits['max_steps']:,} steps.")
        base = {"type": "adamw", "lr": 1e-5 if has_pairs else 1e-4}
        optimizer = {"type": "transformer", "base": base, "no_decay": True}
        trainer: JsonDict = {
            **limits,
            "grad_norm": 1.0,
            "validation_metric": "-loss" if has_pairs else "-perplexity",
            "validate_first": True,
            "optimizer": optimizer,
            "learning_rate_scheduler": {"type": "cosine_annealing", "warmup_ratio": 0.1},
            "callbacks": [],
        }
        loader = {"batch_size": rows, "shuffle": True}
        return {**self._paths(fraction), "model": {}, "data_loader": loader, "trainer": trainer}
