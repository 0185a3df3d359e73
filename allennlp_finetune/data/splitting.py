"""A validation split from one file: the data paths `FILE#train` and `FILE#validation`."""

import hashlib
import itertools
import json
import os
from dataclasses import dataclass
from typing import Any, Iterator, Optional

from allennlp.data import DatasetReader, Instance

from allennlp_finetune.data.records import Record
from allennlp_finetune.registration import CheckedKeys, register, require

SIDES = ("train", "validation")
# Its multiples spread evenly and never repeat, so a sorted or alternating file splits fairly.
_GOLDEN_RATIO = 0.6180339887498949


def check_fraction(value: float) -> None:
    require(0 < value < 1, "validation_fraction", value, "between 0 and 1, such as 0.1")


def _position_by_content(record: Record) -> float:
    """From 0 to 1."""
    text = record.fields.get("text") or json.dumps(record.fields, sort_keys=True, default=str)
    digest = hashlib.sha256()
    for block in [text] if isinstance(text, str) else text:
        digest.update(block.encode())
    return int(digest.hexdigest()[:12], 16) / 16**12


@dataclass(frozen=True)
class Split:
    side: str
    validation_fraction: float

    def _holds_at(self, position: float) -> bool:
        return (position < self.validation_fraction) == (self.side == "validation")

    def holds(self, index: int) -> bool:
        return self._holds_at((index + 1) * _GOLDEN_RATIO % 1)

    def select(self, records: Iterator[Record]) -> Iterator[Record]:
        """This side's share of one file's records, whatever other files are read with it.

        They go by their place in the file. If it is so short that all would be on one side, they
        go by their content, so that a folder of short files is split too.
        """
        head: list[Record] = []
        for record in records:
            head.append(record)
            if self.holds(len(head) - 1) != self.holds(0):
                numbered = enumerate(itertools.chain(head, records))
                return (record for index, record in numbered if self.holds(index))
        return (record for record in head if self._holds_at(_position_by_content(record)))


def parse_split(data_path: Any, validation_fraction: float) -> tuple[Any, Optional[Split]]:
    """The path less its `#train` or `#validation`, and that side. With neither, all is read."""
    if isinstance(data_path, (list, tuple)):
        parsed = [parse_split(entry, validation_fraction) for entry in data_path]
        splits = {split for _, split in parsed}
        require(len(splits) <= 1, "data path", data_path, "marked with the same #side throughout")
        return [path for path, _ in parsed], next(iter(splits), None)
    if isinstance(data_path, (str, os.PathLike)) and not os.path.exists(data_path):
        path, mark, side = str(data_path).rpartition("#")
        if mark and side in SIDES:
            return path, Split(side, validation_fraction)
    return data_path, None


@register(DatasetReader, "split")
class SplitReader(CheckedKeys, DatasetReader):
    """Gives any other reader the `#train` and `#validation` paths."""

    def __init__(
        self,
        reader: DatasetReader,
        validation_fraction: float = 0.1,
        allow_overlap: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_fraction(validation_fraction)
        require(
            not hasattr(reader, "validation_fraction"),
            "dataset_reader.reader",
            type(reader).__name__,
            "used without 'split': it has a 'validation_fraction' of its own",
        )
        # The split is by position in the whole file, so workers are given their shares after it.
        reader._set_distributed_info(None)
        reader.shard_iterable = iter
        self.reader = reader
        self.allow_overlap = allow_overlap
        self._validation_fraction = validation_fraction

    def __getattr__(self, name: str) -> Any:
        # Predictors look for the tokenizer and indexers on the reader.
        if name.startswith("__") or name == "reader":
            raise AttributeError(name)
        return getattr(self.reader, name)

    def split_settings(self) -> dict[str, Any]:
        return {"validation_fraction": self._validation_fraction}

    def _read(self, file_path: Any) -> Iterator[Instance]:
        path, split = parse_split(file_path, self._validation_fraction)
        instances = itertools.islice(self.reader._read(path), self.reader.max_instances)
        for index, instance in enumerate(instances):
            if split is None or split.holds(index):
                yield instance

    def text_to_instance(self, *inputs: Any, **named: Any) -> Instance:
        return self.reader.text_to_instance(*inputs, **named)

    def apply_token_indexers(self, instance: Instance) -> None:
        self.reader.apply_token_indexers(instance)
