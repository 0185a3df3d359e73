"""Labelled rows in the token cache. Each is one document: JSON, padded to whole tokens."""

import json
from dataclasses import dataclass
from typing import Iterable, Iterator, Optional

import numpy as np
from allennlp.common.util import JsonDict
from allennlp.data import Instance
from allennlp.data.fields import TensorField

from allennlp_finetune.data.cache import TokenStore
from allennlp_finetune.data.documents import Encoded
from allennlp_finetune.modeling.tasks.example import NO_WORD, Example, ExampleField

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class LabelledRow:
    input_ids: list[int]
    token_type_ids: Optional[list[int]]
    #: The texts, or the words that are tagged in this row.
    inputs: list[str]
    labels: Optional[list[str]]
    #: Where each piece of those words is read in the row.
    word_positions: Optional[list[int]] = None
    #: Which of its sentence's rows this is, and how many there are.
    window: int = 0
    windows: int = 1
    #: What each piece is to its word. None where each word is one piece.
    pieces: Optional[list[int]] = None

    def instance(self, example: Example) -> Instance:
        ids = np.array(self.input_ids, dtype=np.int64)
        fields = {
            "input_ids": TensorField(ids),
            "attention_mask": TensorField(np.ones(len(ids), dtype=bool)),
        }
        for name, padding in (("token_type_ids", 0), ("word_positions", NO_WORD)):
            if getattr(self, name) is not None:
                fields[name] = TensorField(np.array(getattr(self, name), dtype=np.int64), padding)
        return Instance({**fields, "examples": ExampleField(example)})


def stored(rows: Iterable[tuple[int, LabelledRow]]) -> Iterator[Encoded]:
    """`rows` has each with its line."""
    content, ends, lines = bytearray(), [], []
    for line, row in rows:
        # A checkpoint knows its data by these bytes, so a row without pieces does not name them.
        fields = {name: v for name, v in vars(row).items() if name != "pieces" or v is not None}
        content += json.dumps(fields, separators=(",", ":")).encode()
        content += b" " * (-len(content) % 4)
        ends.append(len(content) // 4)
        lines.append(line)
        if len(ends) == _ROWS_AT_ONCE:
            yield Encoded(np.frombuffer(content, "<i4"), ends, lines)
            content, ends, lines = bytearray(), [], []
    if ends:
        yield Encoded(np.frombuffer(content, "<i4"), ends, lines)


class StoredRows:
    def __init__(self, store: TokenStore) -> None:
        self.store = store

    def __len__(self) -> int:
        return len(self.store.ends)

    def __getitem__(self, index: int) -> LabelledRow:
        start = int(self.store.ends[index - 1]) if index else 0
        fields: JsonDict = json.loads(self.store.tokens(start, self.store.ends[index]).tobytes())
        return LabelledRow(**fields)
