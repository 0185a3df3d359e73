"""Chooses the lines of the log and the progress bars that reach the screen."""

import logging
import re
import sys
from contextlib import ExitStack, contextmanager
from typing import Iterator, Optional, TextIO

import transformers
from allennlp.common import logging as common_logging
from tqdm import tqdm

from allennlp_compat.patch import replaced
from allennlp_finetune.console.text import printable_lines

#: `logger.info(..., extra=LOG_ONLY)` keeps a line of ours off the brief console.
LOG_ONLY = {"is_log_only": True}
# Other libraries' warnings that say nothing is wrong. The last two list unused weights.
_NOISE = re.compile(
    r"You provided a validation dataset but patience"
    r"|vocabulary serialization directory|Parameter local_rank for class"
    r"|worker \d+ received stop message|terminating worker|Terminating process"
    r"|Some weights of the model checkpoint at .* were not used"
    r"|(?s:(?!.*(MISSING|MISMATCH)).*LOAD REPORT)"
)
_COLOR = re.compile(r"\x1b\[[0-9;]*m")
# These write to the screen themselves, and to no file.
_LIBRARY_LOGGERS = ("transformers", "huggingface_hub")
_pinned_bars: list[tqdm] = []
_consoles: list["BriefConsole"] = []


@contextmanager
def pinned_below_the_log(bar: tqdm) -> Iterator[None]:
    _pinned_bars.append(bar)
    try:
        yield
    finally:
        _pinned_bars.pop()


def pinned_bar() -> Optional[tqdm]:
    return _pinned_bars[-1] if _pinned_bars else None


def bar_defaults() -> dict[str, object]:
    """For AllenNLP's other bars. They show only if their work takes a while, and then go."""
    if not _consoles:
        return {}
    return {"disable": bool(_pinned_bars), "delay": 2, "leave": False}


def _shortened(message: str) -> str:
    """transformers reports on a checkpoint's weights in a coloured table."""
    message = _COLOR.sub("", message)
    title, *rows = message.split("\n")
    if "LOAD REPORT from: " not in title:
        return message
    names = (row.partition("|")[0].strip() for row in rows if re.search(r"\| *MIS", row))
    return (
        f"These weights of {title.partition(': ')[2]} start from random values: {', '.join(names)}"
    )


class _BriefHandler(logging.Handler):
    def __init__(self, stream: TextIO, hidden: tuple[str, ...]) -> None:
        super().__init__()
        self._stream, self._hidden = stream, hidden

    def filter(self, record: logging.LogRecord) -> bool:
        if getattr(record, "is_log_only", False) or record.name.startswith(self._hidden):
            return False
        if record.name.startswith("allennlp_finetune."):
            return True
        return record.levelno >= logging.WARNING and not _NOISE.match(record.getMessage())

    def emit(self, record: logging.LogRecord) -> None:
        is_error = record.levelno >= logging.ERROR
        label = "Error: " if is_error else "Warning: " if record.levelno >= logging.WARNING else ""
        bars = [] if common_logging.FILE_FRIENDLY_LOGGING else _pinned_bars
        try:
            text = label + _shortened(self.format(record)).removeprefix(label)
            for bar in bars:
                bar.clear()
            print(printable_lines(text), file=sys.stderr if is_error else self._stream, flush=True)
            for bar in bars:
                bar.refresh()
        except Exception:
            self.handleError(record)  # a closed pipe must not end a run


class BriefConsole(ExitStack):
    """Takes the place of the log's handlers that write to the screen, for the length of a block.

    Nothing is shown from the loggers whose names start with one of `hidden`.
    """

    def __init__(self, hidden: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.log_file: Optional[str] = None
        self._hidden = hidden
        self._handler: Optional[logging.Handler] = None
        self._displaced: list[logging.StreamHandler] = []

    def __enter__(self) -> "BriefConsole":
        _consoles.append(self)
        self.callback(_consoles.pop)
        self.callback(self._give_back)
        is_plain = common_logging.FILE_FRIENDLY_LOGGING
        self.enter_context(replaced(common_logging, "FILE_FRIENDLY_LOGGING", is_plain))
        for library in map(logging.getLogger, _LIBRARY_LOGGERS):
            self.enter_context(replaced(library, "handlers", []))
            self.enter_context(replaced(library, "propagate", True))
        # Its public switch would also hide the hub's bars, and a download is worth showing.
        if hasattr(transformers.utils.logging, "_tqdm_active"):
            self.enter_context(replaced(transformers.utils.logging, "_tqdm_active", False))
        self.take_over()
        return self

    def take_over(self) -> None:
        root = logging.getLogger()
        on_screen = [
            handler
            for handler in root.handlers
            if isinstance(handler, logging.StreamHandler)
            and handler.stream in (sys.stdout, sys.stderr)
        ]
        if on_screen:
            self._displaced = on_screen
            self._handler = _BriefHandler(on_screen[0].stream, self._hidden)
            root.handlers = [*(h for h in root.handlers if h not in on_screen), self._handler]
        # A file or a pipe gets a line for a bar now and then, and no carriage returns.
        common_logging.FILE_FRIENDLY_LOGGING |= not sys.stderr.isatty()

    def _give_back(self) -> None:
        root = logging.getLogger()
        if self._handler in root.handlers:
            others = [handler for handler in root.handlers if handler is not self._handler]
            root.handlers = [*others, *self._displaced]


def follow_new_handlers(log_file: str) -> None:
    """AllenNLP replaces all of the log's handlers once the run has a folder."""
    if _consoles:
        _consoles[-1].log_file = log_file
        _consoles[-1].take_over()


def current_log_file() -> Optional[str]:
    return _consoles[-1].log_file if _consoles else None
