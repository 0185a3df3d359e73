"""Lets training processes take turns, a step each, so that a noisy machine treats them alike."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Optional

import torch

_MARK = "step finished: "


def peak_memory() -> int:
    """The most resident memory, in bytes, since the last call. Linux only."""
    kilobytes = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    Path("/proc/self/clear_refs").write_text("5")
    return int(kilobytes) * 1024


def _peak_gpu_memory() -> int:
    """The same for tensors on the GPU, once the device has finished what it was given."""
    torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


class Turns:
    """The training process's side."""

    def __init__(self) -> None:
        self._started, self._used = time.perf_counter(), time.process_time()

    def step_finished(self) -> None:
        on_gpu = torch.cuda.is_initialized() and torch.cuda.memory_allocated() > 0
        peak = _peak_gpu_memory() if on_gpu else peak_memory()
        result = {"seconds": time.perf_counter() - self._started, "peak": peak}
        result["processor_seconds"] = time.process_time() - self._used
        print(f"\n{_MARK}{json.dumps(result)}", flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self._started, self._used = time.perf_counter(), time.process_time()


class Contender:
    """The benchmark's side. Starting one runs its first step, which is not counted."""

    def __init__(self, command: list[str], environment: Optional[dict[str, str]] = None) -> None:
        self._errors = tempfile.TemporaryFile("w+")
        pipe = subprocess.PIPE
        self._process: Any = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._errors, text=True, env=environment
        )
        self.steps: list[dict[str, float]] = []
        self._read()

    def _read(self) -> dict[str, float]:
        for line in self._process.stdout:
            if line.startswith(_MARK):
                return json.loads(line[len(_MARK) :])
        self._errors.seek(0)
        sys.exit(f"{self._process.args} ended early:\n{self._errors.read()[-4000:]}")

    def step(self) -> None:
        self._process.stdin.write("\n")
        self._process.stdin.flush()
        self.steps.append(self._read())

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
