"""Defers SIGTERM and Ctrl-C to the end of the step, where a checkpoint can be saved."""

import multiprocessing
import os
import signal
import threading
from contextlib import contextmanager
from typing import Any, Iterator

from allennlp.common.util import SigTermReceived

from allennlp_finetune.training.parallel import workers

_EXCEPTIONS = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: SigTermReceived}


class Interrupts:
    def __init__(self) -> None:
        self._received: set[int] = set()
        self._process = os.getpid()

    def _note(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:
            # A forked loader process. It serves one more step after Ctrl-C, but SIGTERM is also
            # how the loader ends it.
            if number == signal.SIGTERM:
                os._exit(1)
            return
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)
        # Not `logging`: the signal may have come in the middle of a write to the same stream.
        os.write(2, b"\nSaving a checkpoint after this step. Press Ctrl-C again to stop now.\n")

    @contextmanager
    def deferred(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._received.clear()
        previous = {number: signal.signal(number, self._note) for number in _EXCEPTIONS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def agreed(self) -> list[type[BaseException]]:
        """What to raise, if any worker has had a signal."""
        counts = workers.total([number in self._received for number in _EXCEPTIONS])
        return [exception for exception, count in zip(_EXCEPTIONS.values(), counts) if count]


@contextmanager
def passed_on_to_workers() -> Iterator[None]:
    """In the process that spawned the workers: tell them too, and wait until they have saved."""
    try:
        yield
    except (KeyboardInterrupt, SigTermReceived):
        children = [child for child in multiprocessing.active_children() if not child.daemon]
        for child in children:
            child.terminate()
        for child in children:
            child.join()
        raise
