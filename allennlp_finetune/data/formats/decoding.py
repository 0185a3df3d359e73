"""From a file to its text, with every line ending made a newline. Memory does not follow size."""

import io
import os
import re
from collections import deque
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Iterator, Optional

import charset_normalizer
from charset_normalizer.utils import identify_sig_or_bom
from xopen import xopen

from allennlp_finetune.data.errors import MAX_RECORD_CHARACTERS, DataError, data_error, too_large

_MARKED = {"utf_8": "utf-8", "utf_16": "utf-16", "utf_32": "utf-32"}
_WIDE = ("utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be")


@contextmanager
def _decompressed(path: Path) -> Iterator[BinaryIO]:
    try:
        # Without the name, xopen goes by the content: browsers unpack a .gz and keep its name.
        with open(os.open(path, os.O_RDONLY), "rb") as raw:
            # It does not know the frame that pzstd starts with.
            with xopen(raw, "rb", threads=0, format={".zst": "zst"}.get(path.suffix)) as file:
                yield file
    except DataError:
        raise
    except Exception as error:  # each decompressor has error types of its own
        problem = f"it cannot be read, or is damaged or cut short ({error})."
        raise data_error(path, None, problem) from error


def first_bytes(path: Path) -> bytes:
    with _decompressed(path) as file:
        return file.read(4096)


def _encoding_of(start: bytes, given: Optional[str]) -> str:
    known = _MARKED.get(identify_sig_or_bom(start)[0] or "") or given
    if known is not None or b"\0" not in start:
        return known or "utf-8"
    # Almost any bytes are valid UTF-16, and charset_normalizer takes some cp1252 and GBK for it.
    # A true reading keeps the line ends, or else the spaces.
    gap = next((gap for gap in "\n\r " if gap.encode() in start), " ")
    least = start.count(gap.encode()) / 2
    likely = [name for name in _WIDE if start.decode(name, "ignore").count(gap) >= least]
    best = charset_normalizer.from_bytes(start, cp_isolation=["utf_8", *likely], threshold=9).best()
    return best.encoding.replace("_", "-") if best else "utf-8"


def _without_marks(text: str, is_last: bool) -> str:
    """Files that were joined keep their byte order marks, and DOS marks a file's end."""
    if is_last:
        text = text.removesuffix("\x1a")
    return re.sub("(?m)^\ufeff+", "", text) if "\ufeff" in text else text


def read_pieces(path: Path, encoding: Optional[str], longest: int) -> Iterator[tuple[int, str]]:
    """(line number, text). A piece is a line with its newline, or a part of a longer line.

    Only CR and LF end a line: U+2028 and its like are text.
    """
    encoding = _encoding_of(first_bytes(path), encoding)
    advice = (
        f"not {encoding.upper()}. Set the reader's 'encoding' to the file's own, such as "
        '"cp1252" or "utf-16-le", or save the file as UTF-8.'
    )
    number = 1
    with _decompressed(path) as file:
        readline = io.TextIOWrapper(file, encoding).readline
        try:
            while piece := readline(longest):
                if "\0" in piece:
                    problem = f"it has a NUL byte, so it is binary data or {advice}"
                    raise data_error(path, number, problem)
                is_last = len(piece) < longest and piece[-1] != "\n"
                yield number, _without_marks(piece, is_last)
                number += piece[-1] == "\n"
        except UnicodeDecodeError as error:
            sound = error.object[: error.start].decode(error.encoding, "ignore")
            number += len(re.findall(r"\r\n?|\n", sound))
            raise data_error(path, number, f"it has bytes that are {advice}") from None


def read_blocks(path: Path, encoding: Optional[str], size: int) -> Iterator[str]:
    """The text of `read_pieces`, many lines at a time, which is faster where none is numbered."""
    with _decompressed(path) as file, suppress(UnicodeDecodeError):
        text = io.TextIOWrapper(file, _encoding_of(first_bytes(path), encoding))
        while True:
            block, rest_of_line = text.read(size), text.readline(size)
            block += rest_of_line
            if "\0" in block:
                break
            is_last = len(rest_of_line) < size and not rest_of_line.endswith("\n")
            yield _without_marks(block, is_last)
            if is_last:
                return
    # The file has a fault, and reading it by line raises the error that says where.
    deque(read_pieces(path, encoding, size), maxlen=0)
    raise data_error(path, None, "it changed while it was read. Run again once it is written.")


def read_lines(path: Path, encoding: Optional[str], advice: str) -> Iterator[tuple[int, str]]:
    for number, piece in read_pieces(path, encoding, MAX_RECORD_CHARACTERS + 2):
        line = piece.removesuffix("\n")
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_large(path, number, advice)
        yield number, line
