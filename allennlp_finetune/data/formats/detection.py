"""Tells a file's format. The reader's key decides, then unmistakable content, then the name."""

import itertools
import re
from pathlib import Path

from allennlp_finetune.data.errors import RecordError, data_error, excerpt
from allennlp_finetune.data.files import FORMAT_OF_SUFFIX, suffix_of
from allennlp_finetune.data.formats.decoding import first_bytes, read_pieces
from allennlp_finetune.data.formats.fields import FieldReader
from allennlp_finetune.data.formats.header import DELIMITERS, candidates, split_cells
from allennlp_finetune.data.formats.options import FormatOptions, UntaggedOptions, WordOptions
from allennlp_finetune.data.records import fold

_UNREADABLE = {
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV or text",
    rb"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or text",
    rb"%PDF-": "a PDF. Extract its text first",
    rb"(?s).{257}ustar[ \0]{1,3}(?<=\0)": "a tar archive. Unpack it, and name its files or folder",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with: git lfs pull",
}
_BINARY = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_STARTS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_ROWS_SAMPLED = 20
_BOOKKEEPING = re.compile(r"(\w+_)?(id|idx|index|labels?)")


def _is_table(first: str, is_wide: bool, schema: FieldReader) -> bool:
    """Whether a file whose name says text opens with a header, so that it is read by columns."""
    for header in candidates([(1, first)], DELIMITERS, schema):
        has_tabs = header.delimiter == "\t"
        if len(header.cells) == 1 or (" " in first and not has_tabs):
            return False  # prose has no row of bare names
        named = header.cells[not header.cells[0] :]  # pandas leaves its index with no name
        others = [cell for cell in named if cell not in schema.columns(header.cells)]
        # Excel saves "Unicode text" as a table with tabs, in UTF-16.
        if (has_tabs and is_wide) or all(_BOOKKEEPING.fullmatch(fold(cell)) for cell in others):
            return True
        raise RecordError("ambiguous")
    return False


def _has_a_sentence_a_row(top: list[tuple[int, str]], schema: FieldReader) -> bool:
    """The same header may stand above a word on each line."""
    for header in candidates(top, DELIMITERS, schema)[:1]:
        column = header.cells.index(schema.columns(header.cells)[-1])
        rows = (split_cells(line, header.delimiter) for number, line in top if number > header.line)
        return any(re.search(r"\S \S|^\[.+\]", row[column]) for row in rows if row[column:])
    return False


def _is_prose(top: list[tuple[int, str]], options: UntaggedOptions) -> bool:
    """Words that spaces part are a sentence, unless there are tags among them."""
    lines = [line.strip() for _, line in top if not line.startswith(("#", "-DOCSTART-"))]
    if options.delimiter or any("\t" in line or "###" in line for line in lines):
        return False
    has_tags = [not options.tags.isdisjoint(line.split()[1:]) for line in lines]
    return any(" " in line for line in lines) and 2 * sum(has_tags) <= len(lines)


def find_format(path: Path, options: FormatOptions, schema: FieldReader) -> str:
    start = first_bytes(path)
    for magic, description in _UNREADABLE.items():
        if re.match(magic, start):
            raise data_error(path, None, f"this is {description}.")
    if options.format is not None:
        return options.format
    by_name = FORMAT_OF_SUFFIX.get(suffix_of(path))
    binary = next((name for magic, name in _BINARY.items() if start.startswith(magic)), by_name)
    if binary in ("parquet", "arrow"):
        return binary
    filled = (item for item in read_pieces(path, options.encoding, 8192) if item[1].strip())
    top = list(itertools.islice(filled, 4))
    if _STARTS_LIKE_JSON.match("".join(piece for _, piece in top)):
        return "json"
    if isinstance(options, WordOptions) and by_name in (None, "tsv"):
        top += itertools.islice(filled, _ROWS_SAMPLED)
        if _has_a_sentence_a_row(top, schema):
            return by_name or "csv"
        return (
            "text" if isinstance(options, UntaggedOptions) and _is_prose(top, options) else "conll"
        )
    if by_name is not None:
        return by_name
    if schema.names_fields or options.delimiter is not None or options.header_line is not None:
        return "csv"  # plain text has no fields to name
    line, first = (top[0][0], top[0][1].strip()) if top else (1, "")
    try:
        return "csv" if _is_table(first, b"\0" in start, schema) else "text"
    except RecordError:
        raise data_error(
            path,
            line,
            f"{excerpt(first)} could be text, or the header of a table of which only some columns "
            'are read. Set the reader\'s \'format\' to "text" or "csv".',
        ) from None
