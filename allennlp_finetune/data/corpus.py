"""Reads files into one stream of documents, and keeps count of what it leaves out."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Iterator, Optional

import numpy as np

from allennlp_finetune.data.documents import DocumentEncoder, Encoded
from allennlp_finetune.data.errors import data_error
from allennlp_finetune.data.records import Record, RecordError
from allennlp_finetune.data.sources import SourceOptions, read_records
from allennlp_finetune.data.splitting import Split

_BATCH_RECORDS = 256
EXAMPLES_KEPT = 5


@dataclass
class Tally:
    """How often something happened, and the first few places, as (file index, line)."""

    count: int
    places: list[tuple[int, int]]

    def add(self, file_index: int, line: int) -> None:
        self.count += 1
        if len(self.places) < EXAMPLES_KEPT:
            self.places.append((file_index, line))


def _is_empty(record: Record) -> bool:
    if record.kind == "chat":
        return not record.content
    text = record.content[1] if record.kind == "prompt" else record.content
    return isinstance(text, str) and not text.strip()


def _joined(documents: list[np.ndarray], records: list[Record]) -> Encoded:
    ends = list(itertools.accumulate(map(len, documents)))
    return Encoded(np.concatenate(documents), ends, [record.line for record in records])


class Corpus:
    """Iterating gives (file index, tokens). Afterwards `summary` says what was found."""

    def __init__(
        self,
        files: list[Path],
        formats: list[str],
        options: SourceOptions,
        encoder: DocumentEncoder,
        split: Optional[Split],
    ) -> None:
        self._files, self._formats = files, formats
        self._options, self._encoder, self._split = options, encoder, split
        self._first: Optional[tuple[Path, Record]] = None
        self._records_seen = 0
        self._empty = Tally(0, [])

    def summary(self) -> dict[str, Any]:
        return {
            "kind": self._first[1].kind if self._first else "text",
            "records": self._records_seen,
            "empty": [self._empty.count, self._empty.places],
        }

    def _records(self, index: int) -> Iterator[Record]:
        path = self._files[index]
        for record in read_records(path, self._formats[index], self._options):
            if _is_empty(record):
                self._empty.add(index, record.line)
                continue
            if self._first is None:
                self._first = path, record
                try:
                    self._encoder.check_kind(record)
                except RecordError as error:
                    raise data_error(path, record.line, str(error)) from None
            first_path, first = self._first
            if record.kind != first.kind and "text" in (record.kind, first.kind):
                raise data_error(
                    path,
                    record.line,
                    f"this is a {record.kind} record, but {first_path}, line {first.line} is a "
                    f"{first.kind} record, and plain text is cut into rows differently. Read one "
                    "kind: narrow the path with a glob, or set the reader's key for the field.",
                )
            self._records_seen += 1
            if self._split is None or self._split.holds(self._records_seen - 1):
                yield record

    def _encode(self, path: Path, kind: str, records: Iterable[Record]) -> Iterator[Encoded]:
        if kind == "text":
            yield from self._encoder.encode_texts(records)
            return
        records = iter(records)
        while batch := list(itertools.islice(records, _BATCH_RECORDS)):
            if kind == "prompt":
                yield _joined(self._encoder.encode_prompts(batch), batch)
                continue
            documents = []
            for record in batch:
                try:
                    documents.append(self._encoder.encode_chat(record))
                except RecordError as error:
                    raise data_error(path, record.line, str(error)) from None
            yield _joined(documents, batch)

    def __iter__(self) -> Iterator[tuple[int, Encoded]]:
        for index, path in enumerate(self._files):
            for kind, records in itertools.groupby(self._records(index), lambda r: r.kind):
                for encoded in self._encode(path, kind, records):
                    yield index, encoded
