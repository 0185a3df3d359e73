"""Finds a file's format and reads its records."""

import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Optional

from allennlp_finetune.data.decoding import first_bytes, read_blocks, read_lines
from allennlp_finetune.data.errors import MAX_RECORD_CHARACTERS, data_error, excerpt, too_large
from allennlp_finetune.data.files import suffix_of
from allennlp_finetune.data.json_source import read_json_values
from allennlp_finetune.data.records import FieldNames, Record, RecordError, make_record
from allennlp_finetune.data.table_source import (
    DELIMITERS,
    Cells,
    find_header,
    read_delimited,
    read_parquet,
)

FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")
DOCUMENTS = ("line", "paragraph", "file")
_FORMAT_OF_SUFFIX = {
    **{f".{name}": name for name in FORMATS[1:]},
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".tab": "tsv",
}
_STARTS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:')


@dataclass(frozen=True)
class SourceOptions:
    fields: FieldNames = FieldNames()
    document: str = "line"
    format: Optional[str] = None
    encoding: Optional[str] = None
    delimiter: Optional[str] = None
    quoting: bool = True


def find_format(path: Path, options: SourceOptions) -> str:
    """The key decides, then unmistakable content, then the name."""
    if options.format is not None:
        return options.format
    start = first_bytes(path)
    by_name = _FORMAT_OF_SUFFIX.get(suffix_of(path))
    if by_name == "parquet" or start.startswith(b"PAR1\x15"):
        return "parquet"
    text = next(read_blocks(path, options.encoding), "")[:8192]
    if _STARTS_LIKE_JSON.match(text):
        return "json"
    if by_name is not None:
        return by_name
    if (
        options.fields not in (FieldNames(), FieldNames(text="text"))
        or options.delimiter is not None
    ):
        return "csv"  # plain text has no fields to name
    # Excel saves "Unicode text" as a table in a .txt file. Prose has no such row of bare names.
    first = text.strip().partition("\n")[0]
    try:
        header = find_header([(1, first)], DELIMITERS, options.fields)
    except RecordError:
        return "csv"
    if header and len(header.cells) > 1 and (header.delimiter == "\t" or " " not in first):
        return "csv"
    return "text"


def _paragraphs(lines: Iterator[tuple[int, str]], path: Path, advice: str) -> Iterator[Record]:
    for is_text, group in itertools.groupby(lines, key=lambda item: bool(item[1].strip())):
        if not is_text:
            continue
        parts: list[str] = []
        size = 0
        for line_number, line in group:
            number = line_number - len(parts)
            parts.append(line)
            size += len(line) + 1
            if size > MAX_RECORD_CHARACTERS:
                raise too_large(path, number, advice)
        yield Record(number, "text", "\n".join(parts))


def _whole_file(blocks: Iterator[str]) -> Iterator[str]:
    """The blocks less the final newlines, which editors add or not as they please."""
    held = 0
    for block in blocks:
        text = block.rstrip("\n")
        if text:
            yield "\n" * held + text
            held = 0
        held += len(block) - len(text)


def _plain_text(path: Path, options: SourceOptions) -> Iterator[Record]:
    if options.document == "file":
        if any(block.strip() for block in read_blocks(path, options.encoding)):
            yield Record(1, "text", _whole_file(read_blocks(path, options.encoding)))
        return
    advice = "Set the reader's 'document' to \"file\", which has no limit."
    lines = read_lines(path, options.encoding, advice)
    if options.document == "paragraph":
        yield from _paragraphs(lines, path, advice)
    else:
        yield from (Record(number, "text", line) for number, line in lines if line.strip())


def _json_cells(path: Path, options: SourceOptions) -> Iterator[Cells]:
    fields = options.fields
    matches: dict[tuple[str, ...], Any] = {}
    for line, value in read_json_values(path, options.encoding):
        if isinstance(value, str) and "text" in fields.wanted_kinds():
            yield line, "text", [fields.name_of("text")], [value]
            continue
        if not isinstance(value, dict):
            example = json.dumps({fields.name_of("text"): "..."})
            raise data_error(
                path, line, f"found {excerpt(value)}, where an object such as {example} belongs."
            )
        # Exports of mixed tables write null for the fields that a row does not use.
        present = tuple(name for name, content in value.items() if content is not None)
        try:
            if present not in matches:
                matches = {present: fields.match(present)}
            match = matches[present] or fields.match(value)
        except RecordError as error:
            raise data_error(path, line, str(error)) from None
        if match is None:
            raise data_error(path, line, fields.explain_mismatch(value))
        yield line, match[0], match[1], [value[name] for name in match[1]]


def read_records(path: Path, file_format: str, options: SourceOptions) -> Iterator[Record]:
    if file_format == "text":
        yield from _plain_text(path, options)
        return
    if file_format == "parquet":
        rows = read_parquet(path, options.fields)
    elif file_format in ("csv", "tsv"):
        usual = "\t" if file_format == "tsv" else ","
        delimiters = options.delimiter or list(dict.fromkeys([usual, *DELIMITERS]))
        rows = read_delimited(path, options.encoding, delimiters, options.quoting, options.fields)
    else:
        rows = _json_cells(path, options)
    for line, kind, names, values in rows:
        try:
            yield make_record(line, kind, names, values)
        except RecordError as error:
            raise data_error(path, line, str(error)) from None
