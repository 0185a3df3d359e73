"""Holds the data's labels against the model and against one another, before training."""

import logging
from collections import Counter
from typing import Optional

from allennlp.common.checks import ConfigurationError
from allennlp.data import DataLoader, DatasetReader

from allennlp_finetune.data.files import DataPath
from allennlp_finetune.data.labelled.reader import LabelledReader
from allennlp_finetune.data.splitting import parse_split
from allennlp_finetune.modeling.tasks.example import Example, ExampleField
from allennlp_finetune.modeling.tasks.model import TaskModel
from allennlp_finetune.registration import suggestion
from allennlp_finetune.training.loop.seeding import preserved_random_state
from allennlp_finetune.training.parallel import workers

logger = logging.getLogger(__name__)

_UNSEEN_NAMED = 5


def _source(loader: Optional[DataLoader]) -> Optional[tuple[DatasetReader, DataPath]]:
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


def check_labels(model: TaskModel, train: DataLoader, other: Optional[DataLoader]) -> None:
    """`other` has the validation or the test data."""
    first, second = _source(train), _source(other)
    if first is None:
        return
    known = {label for one in _first_examples(model, *first) for label in one.labels or ()}
    examples = [] if second is None else _first_examples(model, *second)
    if second is None or model.problem == "regression":
        return
    # A split of one file can put all rows of a rare label on one side.
    is_split = all(parse_split(path, 0.5)[1] for _, path in (first, second))
    singles = {one.labels[0]: one for one in examples if one.labels and len(one.labels) == 1}
    unseen = {label: example for label, example in singles.items() if label not in known}
    for number, (label, example) in enumerate(unseen.items()):
        problem = f"{example.place}: the training data does not have the label {label!r}"
        if not (is_split or example.may_have_unseen_labels or model.is_expected(label, known)):
            rest = f" There are {len(unseen) - 1} more such labels." * (len(unseen) > 1)
            raise ConfigurationError(
                f"{problem}.{suggestion(label, known)} Correct it, or set the reader's "
                f"'allow_unseen_labels' to true, and it counts as wrong.{rest}"
            )
        if number < _UNSEEN_NAMED:
            logger.warning(f"{problem}, so the model cannot learn it.")


def balance_classes(model: TaskModel, loader: DataLoader) -> None:
    """From the rows that training will see, over all workers."""
    counts, rows = Counter[str](), 0
    with preserved_random_state():
        for instance in loader.iter_instances():
            for field in instance.fields.values():
                if isinstance(field, ExampleField):
                    counts.update(field.example.labels or ())
                    rows += 1
    shares = workers.gather((counts, rows))
    model.balance(sum((one for one, _ in shares), Counter()), sum(rows for _, rows in shares))
