"""Reads CSV and TSV."""

import csv
import itertools
from pathlib import Path
from typing import Iterator, Optional, Sequence

from allennlp_finetune.data.errors import (
    MAX_RECORD_CHARACTERS,
    RecordError,
    data_error,
    excerpt,
    too_large,
)
from allennlp_finetune.data.formats.decoding import read_lines
from allennlp_finetune.data.formats.fields import FieldReader
from allennlp_finetune.data.formats.header import Header, Lines, find_header, split_cells
from allennlp_finetune.data.formats.options import FormatOptions
from allennlp_finetune.data.notes import Notes
from allennlp_finetune.data.records import fold

# How far down a header may stand, below titles and notes.
HEADER_SEARCH_LINES = 50
_ADVICE = "Look for a quote that is never closed."


def _header_in(path: Path, lines: Lines, delimiters: Sequence[str], schema: FieldReader) -> Header:
    try:
        header = find_header(lines, delimiters, schema)
    except RecordError as error:
        raise data_error(path, lines[0][0], str(error)) from None
    if header is None:
        cells = max((split_cells(lines[0][1], delimiter) for delimiter in delimiters), key=len)
        problem = f"no header found: {schema.explain_mismatch(cells)}"
        raise data_error(path, lines[0][0], f"{problem} If it is further down, set 'header_line'.")
    return header


def _next_row(rows: Iterator[list[str]], path: Path, line: int) -> Optional[list[str]]:
    usual_limit = csv.field_size_limit(MAX_RECORD_CHARACTERS)  # it is the whole process's
    try:
        return next(rows, None)
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(path, line, _ADVICE) from None
        raise data_error(
            path,
            line,
            f"a quoted cell is not closed properly ({error}). Double each quote inside a "
            "quoted cell, or set the reader's 'quoting' to false if quotes are plain text.",
        ) from None
    finally:
        csv.field_size_limit(usual_limit)


def read_delimited(
    path: Path, delimiters: Sequence[str], options: FormatOptions, schema: FieldReader, notes: Notes
) -> Iterator[tuple[int, dict[str, str]]]:
    lines = itertools.dropwhile(
        lambda item: item[0] < (options.header_line or 0) or not item[1].strip(),
        read_lines(path, options.encoding, _ADVICE),
    )
    top = list(itertools.islice(lines, 1 if options.header_line else HEADER_SEARCH_LINES))
    if not top and options.header_line:
        problem = f"'header_line' is {options.header_line}, but the file ends before that."
        raise data_error(path, None, f"{problem} Give all files their header on the same line.")
    if not top:
        return
    header = _header_in(path, [item for item in top if item[1].strip()], delimiters, schema)
    if header.line > top[0][0]:
        skipped = f"the lines above it, from {excerpt(top[0][1])}, are skipped"
        notes.remark(f"the header is on line {header.line}; {skipped}.")

    body = itertools.chain((item for item in top if item[0] > header.line), lines)
    unstripped = next(csv.reader([dict(top)[header.line]], delimiter=header.delimiter))
    rows = csv.reader(
        (line + "\n" for _, line in body),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if options.quoting else csv.QUOTE_NONE,
        # A header written as "id, text" shows that the space belongs to the delimiter.
        skipinitialspace=header.cells != unstripped,
        strict=True,
    )
    last_read = max(map(header.cells.index, schema.columns(header.cells, optional=False)))
    names = [cell or f"column {index}" for index, cell in enumerate(header.cells, 1)]
    folded_header = [fold(cell) for cell in header.cells]
    while (row := _next_row(rows, path, line := header.line + rows.line_num + 1)) is not None:
        if not any(cell.strip() for cell in row):
            continue
        if any(folded_header[1:]) and [fold(cell) for cell in row] == folded_header:
            continue  # files that were joined keep their headers
        if len(row) <= last_read or any(cell.strip() for cell in row[len(names) :]):
            raise data_error(
                path,
                line,
                f"this row has {len(row)} cells, but the header has {len(names)}: "
                f"{excerpt(row)}. Put quotes around cells that hold {header.delimiter!r} or a line "
                "break, or set the reader's 'delimiter'.",
            )
        notes.move_to(line)
        if any(header.cells[len(row) :]):
            notes.warn(
                "a row has fewer cells than the header, and is read all the same. If it is a note "
                "or the rest of the row above, remove it, or put quotes around that cell."
            )
        if header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
            notes.warn(
                "a quoted cell holds both tabs and line breaks. If these are rows that a stray "
                "quote has joined, set the reader's 'quoting' to false."
            )
        yield line, dict(zip(names, row + [""] * len(names)))
