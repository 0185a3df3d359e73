"""Reads files into one stream of documents, and keeps count of what it leaves out."""

import itertools
from pathlib import Path
from typing import Iterator, Mapping, Optional

from allennlp.common.util import JsonDict

from allennlp_finetune.data.documents import Encoded
from allennlp_finetune.data.errors import RecordError, data_error
from allennlp_finetune.data.formats import FormatOptions, find_format, read_records
from allennlp_finetune.data.formats.fields import FieldReader
from allennlp_finetune.data.kinds.base import RecordEncoder
from allennlp_finetune.data.notes import Notes, Tally
from allennlp_finetune.data.records import Record
from allennlp_finetune.data.splitting import Split


class Corpus:
    """Iterating gives (file index, tokens). Afterwards `summary` says what was found."""

    def __init__(
        self,
        files: list[Path],
        options: FormatOptions,
        schema: FieldReader,
        kinds: Mapping[str, RecordEncoder],
        split: Optional[Split],
        stores_rows: bool = False,
    ) -> None:
        """With `stores_rows`, a document is a whole row in the reader's own encoding."""
        self.files, self.stores_rows = files, stores_rows
        self._formats = [find_format(file, options, schema) for file in files]
        self._options, self._schema, self._kinds, self._split = options, schema, kinds, split
        self._first: Optional[tuple[Path, int, RecordEncoder]] = None
        self._records_seen = self._records_kept = 0
        self._kinds_kept: dict[str, None] = {}
        self._empty = Tally()
        self._notes = Notes()

    def describe(self) -> list[object]:
        """All that the tokens depend on, beside the files' content and the tokenizer."""
        kinds = [kind.describe() for kind in self._kinds.values()]
        split = self._split and vars(self._split)
        return [self._formats, vars(self._options), self._schema.settings(), kinds, split]

    def summary(self) -> JsonDict:
        return {
            "kinds": list(self._kinds_kept) or ["text"],
            "records": self._records_seen,
            "kept": self._records_kept,
            "empty": [self._empty.count, self._empty.places],
            **self._notes.as_json(),
        }

    def _filled_records(self, index: int) -> Iterator[Record]:
        path, notes = self.files[index], self._notes
        for record in read_records(path, self._formats[index], self._options, self._schema, notes):
            kind = self._kinds[record.kind]
            if kind.is_empty(record.fields):
                self._empty.add(index, record.line)
                continue
            first_path, first_line, first = self._first = self._first or (path, record.line, kind)
            if kind.stays_whole != first.stays_whole:
                raise data_error(
                    path,
                    record.line,
                    f"this is a {kind.name} record, but {first_path}, line {first_line} is a "
                    f"{first.name} record, and plain text is cut into rows differently. Read one "
                    "kind: narrow the path with a glob, or set the reader's key for the field.",
                )
            self._records_seen += 1
            yield record

    def _own_records(self, index: int) -> Iterator[Record]:
        records = self._filled_records(index)
        for record in records if self._split is None else self._split.select(records):
            self._records_kept += 1
            self._notes.move_to(record.line)
            yield record

    def records(self) -> Iterator[Record]:
        """Those that iterating would tokenize."""
        for index in range(len(self.files)):
            yield from self._own_records(index)

    def __iter__(self) -> Iterator[tuple[int, Encoded]]:
        for index, path in enumerate(self.files):
            self._notes.file_index = index
            for name, records in itertools.groupby(self._own_records(index), lambda r: r.kind):
                self._kinds_kept[name] = None
                try:
                    for encoded in self._kinds[name].encode(records, self._notes):
                        yield index, encoded
                except RecordError as error:
                    raise data_error(path, self._notes.line, str(error)) from None
