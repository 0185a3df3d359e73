"""Reads CSV, TSV and Parquet."""

import csv
import itertools
import logging
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Optional, Sequence

from allennlp_finetune.data.decoding import read_lines
from allennlp_finetune.data.errors import MAX_RECORD_CHARACTERS, data_error, excerpt, too_large
from allennlp_finetune.data.records import FieldNames, RecordError, fold

logger = logging.getLogger(__name__)

DELIMITERS = (",", ";", "\t", "|")
# How far down a header may stand, below titles and notes.
HEADER_SEARCH_LINES = 50

Cells = tuple[int, str, list[Any], list[Any]]  # line, kind, column names, their values


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    kind: str
    names: list[str]


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def find_header(
    lines: Sequence[tuple[int, str]], delimiters: Sequence[str], fields: FieldNames
) -> Optional[Header]:
    """The first line that names the wanted columns, with the delimiter that makes it do so."""
    found = []
    text_of = dict(lines)
    for number, line in lines:
        if len(line) == 5 and line.lower().startswith("sep=") and len(delimiters) > 1:
            delimiters = line[4]  # Excel's hint
        for delimiter in delimiters:
            cells = _split(line, delimiter)
            match = fields.match(cells)
            # Below a full row of the same table, this is data that happens to hold the word.
            above = _split(text_of.get(number - 1, ""), delimiter)
            if match and not (len(above) == len(cells) and sum(map(bool, above)) > 1):
                found.append(Header(number, delimiter, cells, *match))
                break
    # A title may be the very word "Text"; a real header below it has more columns.
    wide = [h for h in found if sum(map(bool, h.cells)) > 1 and h.line <= found[0].line + 5]
    return next(iter(wide or found), None)


def read_delimited(
    path: Path,
    encoding: Optional[str],
    delimiters: Sequence[str],
    quoting: bool,
    fields: FieldNames,
) -> Iterator[Cells]:
    advice = "Look for a quote that is never closed."
    lines = read_lines(path, encoding, advice)
    top = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    filled = [(number, line) for number, line in top if line.strip()]
    if not filled:
        top = list(itertools.islice((item for item in lines if item[1].strip()), 1))
        filled = top = top + list(itertools.islice(lines, HEADER_SEARCH_LINES))
        if not filled:
            return
    try:
        header = find_header(filled, delimiters, fields)
    except RecordError as error:
        raise data_error(path, filled[0][0], str(error)) from None
    if header is None:
        cells = max((_split(filled[0][1], delimiter) for delimiter in delimiters), key=len)
        raise data_error(
            path,
            filled[0][0],
            f"no header found: {fields.explain_mismatch(cells)} If this line is a title, put an "
            "empty line below it.",
        )
    if header.line > filled[0][0]:
        logger.info(f"{path}: the header is on line {header.line}; the lines above it are skipped.")

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    body = itertools.chain((item for item in top if item[0] > header.line), lines)
    unstripped = next(csv.reader([dict(top)[header.line]], delimiter=header.delimiter))
    rows = csv.reader(
        (line + "\n" for _, line in body),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        # A header written as "id, text" shows that the space belongs to the delimiter.
        skipinitialspace=header.cells != unstripped,
        strict=True,
    )
    columns = [header.cells.index(name) for name in header.names]
    folded_header = [fold(cell) for cell in header.cells]
    width = max(index for index, cell in enumerate(folded_header) if cell) + 1
    while True:
        line = header.line + rows.line_num + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(path, line, advice) from None
            raise data_error(
                path,
                line,
                f"a quoted cell is not closed properly ({error}). Double each quote inside a "
                "quoted cell, or set the reader's 'quoting' to false if quotes are plain text.",
            ) from None
        if not any(cell.strip() for cell in row):
            continue
        if width > 1 and [fold(cell) for cell in row] == folded_header:
            continue  # files that were joined keep their headers
        if len(row) <= max(columns) or any(cell.strip() for cell in row[len(header.cells) :]):
            raise data_error(
                path,
                line,
                f"this row has {len(row)} cells, but the header has {len(header.cells)}: "
                f"{excerpt(row)}. Put quotes around cells that hold {header.delimiter!r} or a line "
                "break, or set the reader's 'delimiter'.",
            )
        if header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
            logger.warning(
                f"{path}, line {line}: a quoted cell holds both tabs and line breaks. If these are "
                "rows that a stray quote has joined, set the reader's 'quoting' to false."
            )
        yield line, header.kind, header.names, [row[column] for column in columns]


def read_parquet(path: Path, fields: FieldNames) -> Iterator[Cells]:
    """Rows are numbered from 1, in place of lines."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise data_error(
            path, None, "Parquet needs pyarrow. Install it with: pip install pyarrow"
        ) from None
    try:
        file = pyarrow.parquet.ParquetFile(path)
        match = fields.match(file.schema_arrow.names)
        if match is None:
            raise RecordError(fields.explain_mismatch(file.schema_arrow.names))
        kind, names = match
        batches = file.iter_batches(batch_size=256, columns=list(dict.fromkeys(names)))
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield number, kind, names, [row[name] for name in names]
    except RecordError as error:
        raise data_error(path, None, str(error)) from None
    except (pyarrow.ArrowException, OSError) as error:
        raise data_error(path, None, f"this is no whole Parquet file ({error}).") from None
