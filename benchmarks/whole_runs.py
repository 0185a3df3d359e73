"""Runs the `allennlp` command to its end, and watches the peak memory of each of its processes."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Mapping, NamedTuple, Optional


class Finished(NamedTuple):
    output: str
    seconds: float
    #: The most resident bytes, of the command's own process and of each worker.
    peak: int
    worker_peaks: list[int]


def _peak(process: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def _workers(process: int) -> list[int]:
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return [
        int(one) for one in children if b"spawn_main" in Path(f"/proc/{one}/cmdline").read_bytes()
    ]


def run(*arguments: object, environment: Optional[Mapping[str, str]] = None) -> Finished:
    """Linux only."""
    command = [sys.executable, "-m", "allennlp", *map(str, arguments)]
    command += ["--include-package", "allennlp_finetune"]
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=environment)
        while process.poll() is None:
            with suppress(OSError, IndexError):  # a process has just ended
                peaks.update((one, _peak(one)) for one in (process.pid, *_workers(process.pid)))
            time.sleep(0.05)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{errors.read()[-4000:]}")
        return Finished(output.read(), seconds, peaks.pop(process.pid), list(peaks.values()))


def saved(config: Mapping[str, object], path: Path) -> Path:
    path.write_text(json.dumps(config))
    return path


def metrics_in(folder: Path) -> dict[str, float]:
    return json.loads((folder / "metrics.json").read_text())
