"""Draws test score against processor time, a panel for each task."""

from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

from matplotlib.figure import Figure


class Point(NamedTuple):
    label: str
    seconds: float
    score: float
    #: Of the mean over seeds. A single run has none.
    standard_error: float = 0.0


class Panel(NamedTuple):
    trainer: Sequence[Point]
    ours: Point


def draw(panels: Mapping[str, Panel], path: Path) -> None:
    figure = Figure(figsize=(3.6 * len(panels), 3.2), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (task, panel) in zip(all_axes, panels.items()):
        for name, points, style in (("Trainer", panel.trainer, "o-"), ("Ours", [panel.ours], "D")):
            _, seconds, scores, errors = zip(*points)
            axes.errorbar(seconds, scores, errors, fmt=style, label=name, capsize=3)
            for point in points:
                place = point.seconds, point.score
                axes.annotate(point.label, place, (6, -12), textcoords="offset points", fontsize=8)
        axes.margins(x=0.3, y=0.15)
        axes.set(title=task, xlabel="Processor seconds", xlim=(0, None))
        axes.grid(alpha=0.3)
    all_axes[0].set_ylabel("Test accuracy or F1")
    all_axes[0].legend(loc="lower right")
    figure.savefig(path, dpi=110)
