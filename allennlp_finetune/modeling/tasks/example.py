"""What a labelled row says, beside its tokens. Labels reach the model as they were written."""

import math
from dataclasses import dataclass
from typing import Collection, Optional

from allennlp.common.util import JsonDict
from allennlp.data.fields import Field

#: Pads the positions of a row's words.
NO_WORD = -1
#: Namespaces of the vocabulary. The second has the labels that share a row with others.
LABELS, MULTI_LABELS = "labels", "multi_labels"
_MOST_NUMBERED_CLASSES = 10


@dataclass(frozen=True)
class Example:
    #: The texts, or the words that are tagged in this row.
    inputs: tuple[str, ...]
    #: None where they are to be predicted.
    labels: Optional[tuple[str, ...]] = None
    file: str = ""
    line: int = 0
    #: The same for all windows of a sentence, and for no other row of its file.
    record: int = 0
    window: int = 0
    windows: int = 1
    may_have_unseen_labels: bool = False
    #: A raw text to tag, whose words the predictor finds.
    text: Optional[str] = None

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else "An instance"

    def to_json(self) -> JsonDict:
        return {"inputs": self.inputs, "labels": self.labels, "place": self.place}


class ExampleField(Field):
    __slots__ = ["example"]

    def __init__(self, example: Example) -> None:
        self.example = example

    def count_vocab_items(self, counter: dict[str, dict[str, int]]) -> None:
        labels = self.example.labels or ()
        for namespace in (LABELS, MULTI_LABELS)[: 1 + (len(labels) > 1)]:
            for label in labels:
                counter[namespace][label] += 1

    def get_padding_lengths(self) -> dict[str, int]:
        return {}

    def as_tensor(self, padding_lengths: dict[str, int]) -> Example:
        return self.example

    def batch_tensors(self, tensor_list: list[Example]) -> list[Example]:
        return tensor_list

    def empty_field(self) -> "ExampleField":
        return ExampleField(Example(()))

    def human_readable_repr(self) -> JsonDict:
        return self.example.to_json()

    def __len__(self) -> int:
        return 1

    def __str__(self) -> str:
        return " ".join(map(repr, self.example.inputs))


def as_number(label: str) -> Optional[float]:
    try:
        number = float(label)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in label else None


def are_measurements(labels: Collection[str]) -> bool:
    """Many numbers, not all of them whole, are hardly the names of classes."""
    numbers = list(map(as_number, labels))
    are_many = len(labels) > _MOST_NUMBERED_CLASSES and None not in numbers
    return are_many and any(number % 1 for number in numbers if number)
