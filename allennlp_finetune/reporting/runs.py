"""Reads what a run has left in its folder, while it may still be writing."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Optional, Sequence

from allennlp_finetune.planning.record import (
    DETAILS_FILE,
    DETAILS_FORMAT,
    RECORD_FILE,
    RECORD_FORMAT,
)


class RunError(ValueError):
    pass


class Output(NamedTuple):
    text: str
    first_step: int
    last_step: int


class Sample(NamedTuple):
    prompt: str
    reference: str
    #: A new one wherever the text changed.
    outputs: list[Output]


@dataclass
class Run:
    name: str
    config: str
    is_finished: bool
    #: The final metrics, or the latest.
    metrics: dict[str, Any] = field(default_factory=dict)
    #: The lines of the record, by kind. Without a record, only epochs and validations.
    lines: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    #: Scores by label, confusions and wrong rows, for a classifier or a tagger.
    details: dict[str, Any] = field(default_factory=dict)
    #: On a page. The seeds of one experiment share theirs.
    color: Optional[str] = None

    def of(self, kind: str) -> list[dict[str, Any]]:
        return self.lines.get(kind, [])

    def has_metric(self, name: str) -> bool:
        return any(f"{side}_{name}" in self.metrics for side in ("training", "validation"))

    def samples(self) -> list[Sample]:
        found: dict[tuple[int, str], Sample] = {}
        # A validation that was cut off, and run again, may have written its step twice.
        for step, line in {line["step"]: line for line in self.of("samples")}.items():
            for index, one in enumerate(line["samples"]):
                sample = found.setdefault(
                    (index, one["prompt"]), Sample(one["prompt"], one["reference"], [])
                )
                if sample.outputs and sample.outputs[-1].text == one["output"]:
                    sample.outputs[-1] = sample.outputs[-1]._replace(last_step=step)
                else:
                    sample.outputs.append(Output(one["output"], step, step))
        return list(found.values())

    @property
    def has_record(self) -> bool:
        return "run" in self.lines


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return {}  # not written yet, or being written


def _read_record(path: Path) -> dict[str, list[dict[str, Any]]]:
    lines: dict[str, list[dict[str, Any]]] = {}
    version = RECORD_FORMAT
    # What follows the last newline is still being written.
    for number, text in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            line = json.loads(text)
            lines.setdefault(line["kind"], []).append(line)
        except (ValueError, KeyError, TypeError):
            raise RunError(f"{path}, line {number} is damaged. Delete that line.") from None
        version = line.get("format", version)
        if version > RECORD_FORMAT:
            raise RunError(f"{path} is in format {version}. Upgrade allennlp_finetune.")
        if version == 1 and line["kind"] == "epoch":  # it had no lines for validations
            lines.setdefault("validation", []).append(line)
    return lines


def _load_run(folder: Path, name: str) -> Run:
    if not (folder / "config.json").is_file():
        raise RunError(
            f"{folder} has no config.json. Give the folder that `allennlp train -s` wrote."
        )
    final = _read_json(folder / "metrics.json")
    config = (folder / "config.json").read_text(encoding="utf-8", errors="replace")
    lines = _read_record(folder / RECORD_FILE) if (folder / RECORD_FILE).is_file() else {}
    if "run" not in lines:
        epochs = filter(None, map(_read_json, folder.glob("metrics_epoch_*.json")))
        ordered = sorted(epochs, key=lambda metrics: metrics["epoch"])
        lines = {"epoch": [{"epoch": metrics["epoch"], "metrics": metrics} for metrics in ordered]}
        lines["validation"] = lines["epoch"]
    latest: dict[str, Any] = {}
    newest = lines.get("epoch", [])[-1:] + lines.get("validation", [])[-1:]
    for line in sorted(newest, key=lambda line: line.get("step", 0)):
        latest.update(line["metrics"])
    details = _read_json(folder / DETAILS_FILE)
    if details.get("format", 0) > DETAILS_FORMAT:
        problem = f"{folder / DETAILS_FILE} is in format {details['format']}."
        raise RunError(f"{problem} Upgrade allennlp_finetune.")
    return Run(name, config, bool(final), final or latest, lines, details)


def load_runs(folders: Sequence[Path]) -> list[Run]:
    """A run goes by its folder's name, or by its path where names repeat."""
    names = [folder.resolve().name for folder in folders]
    return [
        _load_run(folder, name if names.count(name) == 1 else str(folder))
        for folder, name in zip(folders, names)
    ]
