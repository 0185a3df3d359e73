"""From a data path to the files that it means, and from a file to its bytes."""

import bz2
import glob
import gzip
import logging
import lzma
import os
import re
from pathlib import Path
from typing import IO, Any, Callable, Optional

from allennlp.common.file_utils import cached_path

from allennlp_finetune.data.errors import DataError, data_error
from allennlp_finetune.registration import suggestion

logger = logging.getLogger(__name__)

_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz")
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV or text",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or text",
    b"%PDF-": "a PDF. Extract its text first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip, bzip2 or xz",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with: git lfs pull",
}
_NOT_DATA = re.compile(
    r"(README|LICEN[CS]E|NOTICE|COPYING|SOURCE)(\.\w+)?|[Rr]eadme\.\w+|Thumbs\.db|desktop\.ini"
)


def _files_in(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        for name in names:
            if _NOT_DATA.fullmatch(name):
                logger.info(f"Skipping {Path(parent, name)}; name it by itself if it is data.")
            elif not name.startswith((".", "~$")):
                files.append(Path(parent, name))
    return sorted(files)


def _expand(entry: str) -> list[Path]:
    if "://" in entry:
        return [Path(cached_path(entry))]
    path = Path(entry).expanduser()
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
    files = [
        file for match in matches for file in (_files_in(match) if match.is_dir() else [match])
    ]
    if not files:
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        problem = "this folder has no data files." if path.is_dir() else "there is no such file."
        hint = "" if path.is_dir() else suggestion(path.name, siblings)
        raise data_error(entry, None, f"{problem}{hint} Relative paths start from {os.getcwd()}.")
    for file in files:
        if not file.is_file():
            raise data_error(file, None, "this is no regular file. Save the data to a file first.")
    return list(dict.fromkeys(files))


def find_files(data_path: Any) -> list[Path]:
    """The files of a path, a folder, a glob or a URL, or of a list of those, in a fixed order."""
    entries = data_path if isinstance(data_path, (list, tuple)) else [data_path]
    if not entries or not all(isinstance(e, (str, os.PathLike)) and str(e) for e in entries):
        raise DataError(
            f"The data path is {data_path!r}, but must be a file, a folder, a glob, "
            "or a list of those."
        )
    return [file for entry in entries for file in _expand(str(entry))]


def suffix_of(path: Path) -> str:
    """The lower-case suffix, less that of a compression."""
    inner = path.with_suffix("") if path.suffix.lower() in _COMPRESSION_SUFFIXES else path
    return inner.suffix.lower()


def _decompressor(path: Path) -> Optional[Callable[..., Any]]:
    with open(path, "rb") as file:
        start = file.read(32)
    for magic, description in _UNREADABLE.items():
        if start.startswith(magic):
            raise data_error(path, None, f"this is {description}.")
    return next((opener for magic, opener in _COMPRESSIONS.items() if re.match(magic, start)), None)


def open_bytes(path: Path) -> IO[bytes]:
    """The file's content, decompressed if its first bytes say so."""
    return (_decompressor(path) or open)(path, "rb")
