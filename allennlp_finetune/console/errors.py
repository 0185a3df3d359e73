"""Ends a command with an error's message, and leaves its traceback to the log file."""

import errno
import logging
import os
import sys
import traceback
from contextlib import contextmanager
from types import TracebackType
from typing import Iterator, Optional

from allennlp.common.checks import ConfigurationError
from allennlp.common.util import SigTermReceived

from allennlp_finetune.console.screen import LOG_ONLY, current_log_file
from allennlp_finetune.console.text import printable_lines

logger = logging.getLogger(__name__)

_INTERRUPTED = "Interrupted."


class WorkerRefusal(Exception):
    """Carries a message out of a worker, of whose error torch passes on nothing but text."""


def _message_of(error: BaseException, kinds: tuple[type[Exception], ...]) -> Optional[str]:
    """What to print in place of a traceback, if the error is about the input and not the code."""
    if isinstance(error, (KeyboardInterrupt, SigTermReceived)):
        return _INTERRUPTED
    from_worker = str(error).partition(f"{__name__}.{WorkerRefusal.__name__}: ")[2]
    if from_worker:
        return from_worker.strip()
    is_disk_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
    if is_disk_full or isinstance(error, (ConfigurationError, FileNotFoundError, *kinds)):
        return f"Error: {error}"
    if not isinstance(error, Exception):
        return None
    # AllenNLP's own components refuse a key or a file with errors of any type.
    frames = {frame.f_code.co_name: frame for frame, _ in traceback.walk_tb(error.__traceback__)}
    cause = f"{type(error).__name__}: {error}"
    if "read" in frames and "file_path" in frames["read"].f_locals:
        return f"Error while reading {frames['read'].f_locals['file_path']}: {cause}"
    if "from_params" in frames:
        return f"Error while building from the config: {cause}"
    return None


def _end_with(error: BaseException, message: str) -> None:
    """The error still reaches a caller in Python. This holds only if it ends the process."""
    previous = sys.excepthook

    def hook(
        kind: type[BaseException], value: BaseException, frames: Optional[TracebackType]
    ) -> None:
        if value is error:
            print(printable_lines(message), file=sys.stderr)
        else:
            previous(kind, value, frames)

    sys.excepthook = hook


@contextmanager
def errors_as_messages(*kinds: type[Exception], is_worker: bool = False) -> Iterator[None]:
    """`kinds` are further types whose message says it all."""
    try:
        yield
    except BaseException as error:
        message = None if os.environ.get("ALLENNLP_DEBUG") else _message_of(error, kinds)
        if message is None:
            raise
        log_file = current_log_file()
        if log_file is not None and message != _INTERRUPTED:
            logger.error("The run has failed.", exc_info=True, extra=LOG_ONLY)
            message += "" if is_worker else f"\nThe traceback is in {log_file}."
        if is_worker and isinstance(error, Exception):
            raise WorkerRefusal(message) from error
        _end_with(error, message)
        raise
