"""From bytes to text, with every line ending made a newline. Memory does not follow file size."""

import codecs
import io
import lzma
import re
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Optional

from allennlp_finetune.data.errors import MAX_RECORD_CHARACTERS, data_error, too_large
from allennlp_finetune.data.files import open_bytes

_BLOCK_CHARACTERS = 2**18
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Undecodable bytes become a character that no text holds, so that their line can be found.
_UNDECODABLE = "\udfff"
_ERROR_HANDLER = "allennlp_finetune.mark"
codecs.register_error(_ERROR_HANDLER, lambda error: (_UNDECODABLE, getattr(error, "end", 0)))
_MARK_AT_LINE_START = re.compile("^\ufeff+", re.MULTILINE)


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        raise data_error(
            path, None, f"it cannot be read, or is damaged or cut short ({error})."
        ) from error


def first_bytes(path: Path) -> bytes:
    with _damage_reported(path), open_bytes(path) as file:
        return file.read(4096)


def _find_encoding(path: Path, given: Optional[str]) -> str:
    start = first_bytes(path)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    if given is not None:
        return given
    # UTF-16 without a mark: Latin text leaves every other byte zero.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 40:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def read_blocks(path: Path, given_encoding: Optional[str]) -> Iterator[str]:
    encoding = _find_encoding(path, given_encoding)
    line, at_line_start = 1, True
    with _damage_reported(path), open_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding, _ERROR_HANDLER, newline=None)
        block = text.read(_BLOCK_CHARACTERS)
        while block:
            following = text.read(_BLOCK_CHARACTERS)
            faults = [index for index in map(block.find, (_UNDECODABLE, "\0")) if index >= 0]
            if faults:
                problem = (
                    "a NUL byte, so it is binary data or not"
                    if block[min(faults)] == "\0"
                    else "bytes that are not"
                )
                raise data_error(
                    path,
                    line + block.count("\n", 0, min(faults)),
                    f"it has {problem} {encoding.upper()}. Set the reader's 'encoding' to the "
                    'file\'s own, such as "cp1252" or "utf-16-le", or save the file as UTF-8.',
                )
            line += block.count("\n")
            if "\ufeff" in block:  # files that were joined keep their marks
                block = _MARK_AT_LINE_START.sub("", ("\n" if at_line_start else "x") + block)[1:]
            at_line_start = block.endswith("\n")
            yield block if following else block.removesuffix("\x1a")  # DOS's end-of-file mark
            block = following


def read_lines(path: Path, encoding: Optional[str], advice: str) -> Iterator[tuple[int, str]]:
    """(number, line). Only CR and LF end a line: U+2028 and its like are text."""
    number = 1
    pending: list[str] = []
    pending_size = 0
    for block in read_blocks(path, encoding):
        *lines, rest = block.split("\n")
        if pending_size + len(lines[0] if lines else rest) > MAX_RECORD_CHARACTERS:
            raise too_large(path, number, advice)
        if lines:
            lines[0] = "".join(pending) + lines[0]
            pending, pending_size = [], 0
            yield from enumerate(lines, number)
            number += len(lines)
        pending.append(rest)
        pending_size += len(rest)
    if pending_size:
        yield number, "".join(pending)
