"""Reads JSON Lines, a JSON array, or JSON objects one after another, without loading the file."""

import json
import re
from pathlib import Path
from typing import Any, Iterator, Optional

from allennlp_finetune.data.decoding import read_blocks
from allennlp_finetune.data.errors import (
    MAX_NESTING,
    MAX_RECORD_CHARACTERS,
    data_error,
    excerpt,
    too_large,
)

_NOT_SPACE = re.compile(r"[^ \t\n]")
# A value that fails this close to the end of the buffer may only be cut short.
_LONGEST_LITERAL = 16


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return False
    return True


class _Scanner:
    def __init__(self, path: Path, encoding: Optional[str]) -> None:
        self.path = path
        self.line = 1
        self._blocks = read_blocks(path, encoding)
        self._text = ""
        self._position = 0
        self._decode = json.JSONDecoder().raw_decode

    def _read_more(self) -> bool:
        """At least double what is unread, so that a long record costs linear time."""
        parts = [self._text[self._position :]]
        added = 0
        for block in self._blocks:
            parts.append(block)
            added += len(block)
            if added > len(parts[0]):
                break
        self._text, self._position = "".join(parts), 0
        return added > 0

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while True:
            found = _NOT_SPACE.search(self._text, self._position)
            self._advance(found.start() if found else len(self._text))
            if found or not self._read_more():
                return found[0] if found else ""

    def skip(self) -> None:
        self._position += 1

    def value(self) -> Any:
        advice = 'Split it, or take the records out of an object such as {"data": [...]}.'
        too_deep = f"this record is nested more than {MAX_NESTING} deep. Flatten it."
        while True:
            try:
                value, end = self._decode(self._text, self._position)
                break
            except RecursionError:
                raise data_error(self.path, self.line, too_deep) from None
            except json.JSONDecodeError as error:
                is_at_end = error.pos >= len(self._text) - _LONGEST_LITERAL
                if is_at_end or error.msg.startswith("Unterminated string"):
                    if len(self._text) - self._position > MAX_RECORD_CHARACTERS:
                        raise too_large(self.path, self.line, advice) from None
                    if self._read_more():
                        continue
                start = self._text[self._position : self._position + 200].partition("\n")[0]
                lines_in = error.doc.count(
                    "\n", len(error.doc) - len(self._text) + self._position, error.pos
                )
                later = f" on line {self.line + lines_in}" if lines_in else ""
                raise data_error(
                    self.path,
                    self.line,
                    f"this record is not valid JSON ({error.msg.removesuffix(' at')}{later}): "
                    f"{excerpt(start)}. Correct it, or set the reader's 'format' if the file is "
                    "not JSON.",
                ) from None
            except ValueError as error:  # a number of thousands of digits
                raise data_error(self.path, self.line, f"this is not valid JSON: {error}") from None
        if end - self._position > MAX_RECORD_CHARACTERS:
            raise too_large(self.path, self.line, advice)
        if isinstance(value, (dict, list)) and _is_too_deep(value):
            raise data_error(self.path, self.line, too_deep)
        self._advance(end)
        return value


def _array_items(scanner: _Scanner) -> Iterator[tuple[int, Any]]:
    opened = scanner.line
    scanner.skip()
    while scanner.peek() not in ("]", ""):
        yield scanner.line, scanner.value()
        if scanner.peek() == ",":
            scanner.skip()
        elif scanner.peek() not in ("]", ""):
            raise data_error(scanner.path, scanner.line, "a comma is missing before this record.")
    if not scanner.peek():
        raise data_error(
            scanner.path,
            scanner.line,
            f"the array that opens on line {opened} is never closed, so the file may be cut "
            "short. Restore the rest, or end it with ].",
        )
    scanner.skip()


def read_json_values(path: Path, encoding: Optional[str]) -> Iterator[tuple[int, Any]]:
    """(first line, value) of each record."""
    scanner = _Scanner(path, encoding)
    has_listed_strings = False
    while scanner.peek():
        if has_listed_strings:
            raise data_error(
                path,
                scanner.line,
                "the records are lists of strings, which could be texts, words or pairs. Make "
                "each an object, with 'text', or with 'prompt' and 'completion'.",
            )
        if scanner.peek() != "[":
            yield scanner.line, scanner.value()
            continue
        for line, value in _array_items(scanner):
            has_listed_strings = has_listed_strings or isinstance(value, str)
            yield line, value
