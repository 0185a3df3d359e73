"""From a file to its records. Each format gives fields by name, and the schema reads them."""

import json
from pathlib import Path
from typing import Iterator, Mapping

from allennlp_finetune.data.errors import RecordError, data_error, excerpt
from allennlp_finetune.data.formats.arrow import read_arrow
from allennlp_finetune.data.formats.conll import read_conll
from allennlp_finetune.data.formats.delimited import read_delimited
from allennlp_finetune.data.formats.detection import find_format
from allennlp_finetune.data.formats.fields import FieldReader
from allennlp_finetune.data.formats.header import DELIMITERS
from allennlp_finetune.data.formats.json_values import read_json_values
from allennlp_finetune.data.formats.options import (
    FORMATS,
    FormatOptions,
    UntaggedOptions,
    WordOptions,
)
from allennlp_finetune.data.formats.plain_text import DOCUMENTS, read_texts
from allennlp_finetune.data.notes import Notes
from allennlp_finetune.data.records import Record

__all__ = ["DOCUMENTS", "FORMATS", "FormatOptions", "find_format", "read_records"]

Entries = Iterator[tuple[int, Mapping[str, object]]]


def _json_objects(path: Path, options: FormatOptions, schema: FieldReader) -> Entries:
    name = schema.first_field
    takes_text = bool(schema.columns([name]))
    for line, value in read_json_values(path, options.encoding):
        if isinstance(value, str) and takes_text:
            value = {name: value}
        if not isinstance(value, dict):
            problem = f"found {excerpt(value)}, where an object such as {json.dumps({name: '...'})}"
            raise data_error(path, line, f"{problem} belongs.")
        yield line, value


def _entries(
    path: Path, file_format: str, options: FormatOptions, schema: FieldReader, notes: Notes
) -> Entries:
    if file_format in ("parquet", "arrow"):
        return read_arrow(path, file_format, schema)
    if file_format in ("csv", "tsv"):
        usual = "\t" if file_format == "tsv" else ","
        delimiters = options.delimiter or list(dict.fromkeys([usual, *DELIMITERS]))
        return read_delimited(path, delimiters, options, schema, notes)
    return _json_objects(path, options, schema)


def _refuse_columns(path: Path, options: WordOptions) -> None:
    for key, other in (("word_column", "tokens_key"), ("tag_column", "tags_key")):
        value = getattr(options, key)
        if options.heeds_names and value is not None and getattr(options, other) is None:
            problem = f"'{key}' is {value!r}, but this file has records, and no word on each line."
            raise data_error(path, None, f"{problem} Name the field in the reader's '{other}'.")


def read_records(
    path: Path, file_format: str, options: FormatOptions, schema: FieldReader, notes: Notes
) -> Iterator[Record]:
    if file_format == "text":
        for line, text in read_texts(path, options.encoding, options.document):
            yield Record(line, "text", {"text": text})
        return
    if file_format == "conll" and isinstance(options, WordOptions):
        for line, sentence in read_conll(path, options, notes):
            yield Record(line, "tagged", sentence)
        return
    if isinstance(options, WordOptions) and not isinstance(options, UntaggedOptions):
        _refuse_columns(path, options)
    place = None
    try:
        for place, fields in _entries(path, file_format, options, schema, notes):
            notes.move_to(place)
            yield Record(place, *schema.read(fields, notes))
    except RecordError as error:
        raise data_error(path, place, str(error)) from None
