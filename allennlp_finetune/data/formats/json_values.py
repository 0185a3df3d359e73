"""Reads JSON Lines, a JSON array, or JSON objects one after another, without loading the file.

`json` parses every record. ijson only cuts the stream into records, because its own parsers
refuse NaN, respell numbers, and put "?" for half of a surrogate pair.
"""

import itertools
import json
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Iterator, Optional

from ijson import IncompleteJSONError, sendable_list
from ijson.backends.python import Lexer

from allennlp_finetune.data.errors import (
    MAX_RECORD_CHARACTERS,
    RecordError,
    data_error,
    excerpt,
    too_large,
)
from allennlp_finetune.data.formats.decoding import read_pieces
from allennlp_finetune.data.records import parse_json

_PIECE_CHARACTERS = 2**20
_DEPTH = {"{": 1, "[": 1, "}": -1, "]": -1}
_ADVICE = 'Split it, or take the records out of an object such as {"data": [...]}.'

Pieces = Iterator[tuple[int, str]]


def _lexemes(path: Path, pieces: Pieces) -> Pieces:
    """Each with its line, and with the line breaks or the space before it."""
    found = sendable_list()
    lexer = Lexer(found)
    line = last_line = end = fed = 0
    try:
        # The last piece brings out a word or a string that the file ends in.
        for number, piece in itertools.chain(filter(itemgetter(1), pieces), [(0, ' "')]):
            lexer.send(piece)
            fed, line = fed + len(piece), number or line
            for position, lexeme in found:
                first_line = line - lexeme.removesuffix('\n "').count("\n")
                space = "\n" * (first_line - last_line) or " " * (position > end)
                yield first_line, space + (lexeme if number else lexeme.removesuffix(' "'))
                last_line, end = line, position + len(lexeme)
            found.clear()
            if fed - end > MAX_RECORD_CHARACTERS:
                raise too_large(path, last_line or line, _ADVICE)
    finally:
        with suppress(IncompleteJSONError):
            lexer.close()


def _record(path: Path, line: int, first: str, lexemes: Pieces) -> object:
    """The value that opens with the lexeme `first`."""
    parts, depth, size = [first], _DEPTH.get(first, 0), len(first)
    while depth > 0 and size <= MAX_RECORD_CHARACTERS and (item := next(lexemes, None)):
        parts.append(item[1])
        depth, size = depth + _DEPTH.get(item[1][-1], 0), size + len(item[1])
    text = "".join(parts)
    try:
        return parse_json(text)
    except RecordError as error:
        raise data_error(path, line, str(error)) from None
    except json.JSONDecodeError as error:
        if size > MAX_RECORD_CHARACTERS and error.pos >= size - len(parts[-1]):
            raise too_large(path, line, _ADVICE) from None
        later = f" on line {line + error.lineno - 1}" if error.lineno > 1 else ""
        cause = error.msg.removesuffix(" at") + later
    except ValueError as error:  # a number of thousands of digits
        cause = str(error)
    raise data_error(
        path,
        line,
        f"this record is not valid JSON ({cause}): {excerpt(text[:80].splitlines()[0])}. Correct "
        "it, or set the reader's 'format' if the file is not JSON.",
    )


def _items(path: Path, opened: int, lexemes: Pieces) -> Iterator[tuple[int, object]]:
    line, needs_comma = opened, False
    for line, lexeme in lexemes:
        if lexeme.lstrip() == "]":
            return
        if not needs_comma:
            yield line, _record(path, line, lexeme.lstrip(), lexemes)
        elif lexeme.lstrip() != ",":
            raise data_error(path, line, "a comma is missing before this record.")
        needs_comma = not needs_comma
    raise data_error(
        path,
        line,
        f"the array that opens on line {opened} is never closed, so the file may be cut short. "
        "Restore the rest, or end it with ].",
    )


def _streamed(path: Path, lexemes: Pieces) -> Iterator[tuple[int, object]]:
    has_listed_strings = False
    for line, lexeme in lexemes:
        if has_listed_strings:
            raise data_error(
                path,
                line,
                "the records are lists of strings, which could be texts, words or pairs. Make "
                "each an object, with 'text', or with 'prompt' and 'completion'.",
            )
        if lexeme.lstrip() != "[":
            yield line, _record(path, line, lexeme.lstrip(), lexemes)
            continue
        for item in _items(path, line, lexemes):
            has_listed_strings = has_listed_strings or isinstance(item[1], str)
            yield item


def read_json_values(path: Path, encoding: Optional[str]) -> Iterator[tuple[int, object]]:
    """(first line, value) of each record."""
    pieces = read_pieces(path, encoding, _PIECE_CHARACTERS)
    for line, piece in pieces:
        if not piece.strip():
            continue
        while piece[0] == "{" and piece[-1] != "\n" and len(piece) <= MAX_RECORD_CHARACTERS:
            if (rest := next(pieces, None)) is None:
                break
            piece += rest[1]  # a long line
        value = None
        with suppress(ValueError):
            value = parse_json(piece)
        is_whole = isinstance(value, (dict, str)) and len(piece) <= MAX_RECORD_CHARACTERS + 1
        if not is_whole:  # not a record to a line, from here on
            yield from _streamed(path, _lexemes(path, itertools.chain([(line, piece)], pieces)))
            return
        yield line, value
