"""Compares the data's labels with the model's and with one another, before training."""

import logging
from collections import Counter
from typing import Iterator, Optional

import regex
from allennlp.common.checks import ConfigurationError
from allennlp.data import DataLoader

from allennlp_finetune.data.files import DataPath
from allennlp_finetune.data.labelled.reader import LabelledReader
from allennlp_finetune.data.splitting import parse_split
from allennlp_finetune.modeling.tasks.classifier import TransformerClassifier
from allennlp_finetune.modeling.tasks.example import Example, are_measurements
from allennlp_finetune.modeling.tasks.model import TaskModel
from allennlp_finetune.registration import suggestion

logger = logging.getLogger(__name__)

_UNSEEN_NAMED = 5
# Fewer records with several labels than this share are likelier to be slips than the task.
_FEW_WITH_SEVERAL = 0.03
_FEWEST_UNSEEN = 8
_UNITS = regex.compile(r"[\p{Sc}%]")

Source = tuple[LabelledReader, DataPath]


def _source(loader: Optional[DataLoader]) -> Optional[Source]:
    reader = getattr(loader, "reader", None)
    return (
        (reader, loader.data_path)
        if loader is not None and isinstance(reader, LabelledReader)
        else None
    )


def _first_examples(model: TaskModel, reader: LabelledReader, path: DataPath) -> list[Example]:
    examples = reader.first_examples(path)
    for example in examples:
        model.targets_of(example)
    return examples


def _doubts_about_problem(model: TaskModel, sources: list[Source]) -> Iterator[ConfigurationError]:
    """Where the config has no 'problem', and the labels could mean another one."""
    reader, path = sources[0]
    if are_measurements([_UNITS.sub("", label) for label in model.labels]):
        label, count = next(iter(reader.counts_of(path, "labels").items()))
        yield ConfigurationError(
            f"{reader.stand_in(path, count, ()).place}: the label is {label}, and the labels are "
            f"{len(model.labels):,} different numbers. Set the model's 'problem' to "
            '"regression", or to "single_label" if each is a class.'
        )
    records, several = Counter[bool](), None
    for reader, path in sources:
        for size, count in reader.counts_of(path, "labels_a_record").items():
            records[size == "1"] += count.times
            if int(size) > 1:
                several = several or reader.stand_in(path, count, ())
    total = sum(records.values())
    if model.problem == "multi_label" and several and records[False] <= _FEW_WITH_SEVERAL * total:
        yield ConfigurationError(
            f"{several.place}: this record has several labels, but {records[True]:,} of the "
            f"{total:,} have exactly one. Give it one, or if several can apply, set the model's "
            "'problem' to \"multi_label\"."
        )


def check_labels(model: TaskModel, train: DataLoader, other: Optional[DataLoader]) -> None:
    """`other` has the validation or the test data."""
    first, second = _source(train), _source(other)
    if first is None:
        return
    if isinstance(model, TransformerClassifier) and model.given_problem is None:
        for error in _doubts_about_problem(model, [first, *filter(None, [second])]):
            model.defaults.refuse(error)
    known = {label for one in _first_examples(model, *first) for label in model.labels_of(one)}
    examples = [] if second is None else _first_examples(model, *second)
    if second is None or model.problem == "regression":
        return
    # A split of one file can put all rows of a rare label on one side.
    is_split = all(parse_split(path)[1] for _, path in (first, second))
    singles = {model.labels_of(one)[0]: one for one in examples if len(one.labels or ()) == 1}
    unseen = {label: example for label, example in singles.items() if label not in known}
    counts = second[0].counts_of(second[1], "labels")
    lost = sum(count.times for label, count in counts.items() if model.label_for(label) in unseen)
    is_most = lost >= _FEWEST_UNSEEN and 2 * lost > sum(count.times for count in counts.values())
    for number, (label, example) in enumerate(unseen.items()):
        problem = f"{example.place}: the training data does not have the label {label!r}"
        if not (is_split or example.may_have_unseen_labels or model.is_expected(label, known)):
            rest = f" There are {len(unseen) - 1} more such labels." * (len(unseen) > 1)
            raise ConfigurationError(
                f"{problem}.{suggestion(label, known)} Correct it, or set the reader's "
                f"'allow_unseen_labels' to true, and it counts as wrong.{rest}"
            )
        if is_most and not (number or example.may_have_unseen_labels):
            model.defaults.refuse(
                ConfigurationError(
                    f"{problem}, nor most others that are scored, so they are hardly classes. "
                    "Check the reader's 'label_key'. For amounts, set the model's 'problem' to "
                    "\"regression\". To go on, set the reader's 'allow_unseen_labels' to true."
                )
            )
        if number < _UNSEEN_NAMED:
            logger.warning(f"{problem}, so the model cannot learn it.")
