"""Finds a table's header below any title, and refuses a guess that could drop rows."""

import csv
import re
from typing import NamedTuple, Optional, Sequence

from allennlp_finetune.data.errors import RecordError, excerpt
from allennlp_finetune.data.formats.fields import FieldReader

DELIMITERS = (",", ";", "\t", "|")
_NAME = re.compile(r"[^\W\d][\w-]*|#|")

Lines = Sequence[tuple[int, str]]


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))


def split_cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def candidates(lines: Lines, delimiters: Sequence[str], schema: FieldReader) -> list[Header]:
    """The lines that name the wanted columns, each with the delimiter that makes it do so."""
    found = []
    for number, line in lines:
        if len(line) == 5 and line.lower().startswith("sep=") and len(delimiters) > 1:
            delimiters = line[4]  # Excel's hint
        headers = (Header(number, one, split_cells(line, one)) for one in delimiters)
        found += [header for header in headers if schema.columns(header.cells)][:1]
    return found


def _could_be_data(lines: Lines, header: Header) -> bool:
    """Whether the lines above could be the table's top, and `header` a row that holds the word."""
    cells = ((number, split_cells(line, header.delimiter)) for number, line in lines)
    every = {number: Header(number, header.delimiter, row) for number, row in cells if any(row)}
    rows = [
        row
        for row in every.values()
        if row.line < header.line and not re.match(r"(?i)#\s*\w|sep=", row.cells[0])
    ]
    # An empty line sets a title off, unless every line has one after it.
    is_set_off = header.line - 1 not in [row.line for row in rows] and (
        header.line + 1 in every or header.line == max(every)
    )
    if header.width == 1:  # any line fits a single column
        return bool(rows) and (len(rows) > 1 or not is_set_off)
    if any(row.width > 1 for row in rows) and any(cell.isdigit() for cell in header.cells):
        return True
    full = [row for row in rows if len(row.cells) == len(header.cells) and row.width > 1]
    has_names = any(all(map(_NAME.fullmatch, row.cells)) for row in full)
    return len(full) > 1 or has_names or (bool(full) and full[0] == rows[-1] and not is_set_off)


def find_header(lines: Lines, delimiters: Sequence[str], schema: FieldReader) -> Optional[Header]:
    """`lines` are the first that are not blank."""
    found = candidates(lines, delimiters, schema)
    if not found:
        return None
    # A title may be the very word "Text". The real header below it is a row of several names.
    wider = (
        header
        for header in found
        if header.width > 1
        and header.line <= found[0].line + 5
        and (len(found[0].cells) > 1 or all(len(cell.split()) < 2 for cell in header.cells))
    )
    header = found[0] if found[0].width > 1 else next(wider, found[0])
    if _could_be_data(lines, header):
        raise RecordError(
            f"the header is ambiguous. It could be this line, {excerpt(lines[0][1])}, or line "
            f"{header.line}, {excerpt(dict(lines)[header.line])}. If it is this one, name its "
            "columns with the reader's keys, such as 'text_key'. If the "
            f"lines above the other are a title, set 'header_line' to {header.line}."
        )
    return header
