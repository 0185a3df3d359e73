"""Finds a table's header below any title, and refuses a guess that could drop rows."""

import csv
import re
from typing import NamedTuple, Optional, Sequence

from allennlp_finetune.data.errors import RecordError, excerpt
from allennlp_finetune.data.schema import Schema

DELIMITERS = (",", ";", "\t", "|")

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


def candidates(lines: Lines, delimiters: Sequence[str], schema: Schema) -> list[Header]:
    """The lines that name the wanted columns, each with the delimiter that makes it do so."""
    found = []
    for number, line in lines:
        if len(line) == 5 and line.lower().startswith("sep=") and len(delimiters) > 1:
            delimiters = line[4]  # Excel's hint
        headers = (Header(number, one, split_cells(line, one)) for one in delimiters)
        found += [header for header in headers if schema.columns(header.cells)][:1]
    return found


def _could_be_data(above: Lines, header: Header) -> bool:
    """Whether the lines above could be the table's top, and `header` a row that holds the word."""
    rows = {
        number: Header(number, header.delimiter, cells)
        for number, line in above
        if any(cells := split_cells(line, header.delimiter)) and not re.match("(?i)#|sep=.$", line)
    }
    if header.width > 1:
        full = [
            n for n, row in rows.items() if len(row.cells) == len(header.cells) and row.width > 1
        ]
        return len(full) > 1 or header.line - 1 in full
    if len(rows) <= 1 or header.line - 1 in rows:
        return header.line - 1 in rows
    # Any line fits a single column. Only a phrase with a few notes below it is surely a title.
    return len(rows) > 4 or " " not in rows[min(rows)].cells[0].strip()


def find_header(lines: Lines, delimiters: Sequence[str], schema: Schema) -> Optional[Header]:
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
    if _could_be_data([item for item in lines if item[0] < header.line], header):
        raise RecordError(
            f"the header is ambiguous. It could be this line, {excerpt(lines[0][1])}, or line "
            f"{header.line}, {excerpt(dict(lines)[header.line])}. If it is this one, name its "
            "columns with the reader's 'text_key', or 'prompt_key' and 'completion_key'. If the "
            f"lines above the other are a title, set 'header_line' to {header.line}."
        )
    return header
