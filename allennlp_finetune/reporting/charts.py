"""The report's charts, as SVG. matplotlib is imported only when one is drawn."""

import io
import math
from contextlib import contextmanager
from typing import Any, Iterator, NamedTuple, Optional, Sequence

import numpy as np

from allennlp_finetune.reporting.runs import Run

# Okabe and Ito's palette, which stays distinct under colour blindness.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_STYLE = {
    "font.size": 10,
    "svg.fonttype": "none",
    "text.parse_math": False,  # a "$" in a name stays a dollar sign
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "svg.hashsalt": "allennlp_finetune",
}
_MOST_STAGE_LABELS = 14
_TITLES = {
    "loss": "Loss",
    "perplexity": "Perplexity",
    "bleu": "BLEU",
    "chrf": "chrF",
    "rouge_l": "ROUGE-L",
    "exact_match": "Exact match",
    "f1": "Span F1",
    "accuracy": "Accuracy",
    "macro_f1": "Macro F1",
    "micro_f1": "Micro F1",
    "pearson": "Pearson's r",
}


class Chart(NamedTuple):
    title: str
    note: str
    svg: bytes


def color_of(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def _color(runs: Sequence[Run], index: int) -> str:
    return runs[index].color or color_of(index)


@contextmanager
def _axes(output: io.BytesIO, x_label: str, height: float = 2.9) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.8, height), layout="constrained")
        axes = figure.add_subplot(xlabel=x_label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        yield axes
        figure.savefig(output, format="svg", metadata={"Date": None, "Creator": None})


def _mark_stages(axes: Any, runs: Sequence[Run]) -> None:
    stages = [(index, line) for index, run in enumerate(runs) for line in run.of("stage")]
    for index, line in stages:
        axes.axvline(line["step"] + 0.5, color=_color(runs, index), linewidth=0.8, linestyle=":")
        if len(stages) <= _MOST_STAGE_LABELS:
            place = (line["step"] + 0.5, 1.01)
            style = {"color": _color(runs, index), "fontsize": 8, "ha": "center", "va": "bottom"}
            axes.text(*place, line["stage"], transform=axes.get_xaxis_transform(), **style)


def _smoothed(values: list[float]) -> np.ndarray:
    window = np.ones(len(values) // 50 * 2 + 1)
    return np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")


def _plot_steps(axes: Any, run: Run, key: str, color: str) -> None:
    lines = [line for line in run.of("step") if line[key]]
    if lines:
        steps, values = [line["step"] for line in lines], [line[key] for line in lines]
        axes.plot(steps, values, color=color, linewidth=0.7, alpha=0.3)
        axes.plot(
            steps, _smoothed(values), color=color, linewidth=1.5, marker="." * (len(lines) < 3)
        )


def _plot_metric(axes: Any, run: Run, key: str, by_step: bool, **style: Any) -> None:
    lines = run.of("validation" if key.startswith("validation_") else "epoch")
    # Beside a run without steps, an epoch is drawn at its last validation.
    latest = {
        line["step"] if by_step else line["epoch"] + 1: line["metrics"][key]
        for line in lines
        if key in line["metrics"]
    }
    points = list(latest.items())
    if f"initial_{key}" in run.metrics:
        points.insert(0, (0, run.metrics[f"initial_{key}"]))
    if points:
        axes.plot(*zip(*points), markersize=4, linewidth=1.2, **style)


def _metric_chart(runs: Sequence[Run], metric: str) -> Optional[Chart]:
    if not any(run.has_metric(metric) or (metric == "loss" and run.of("step")) for run in runs):
        return None
    by_step = all(run.has_record for run in runs)
    output = io.BytesIO()
    with _axes(output, "step" if by_step else "epochs done") as axes:
        for index, run in enumerate(runs):
            color = _color(runs, index)
            if by_step and metric == "loss":
                _plot_steps(axes, run, "loss", color)
            else:
                _plot_metric(axes, run, f"training_{metric}", by_step, color=color, marker=".")
            style = {"color": color, "marker": "o", "linestyle": "--", "markerfacecolor": "white"}
            _plot_metric(axes, run, f"validation_{metric}", by_step, **style)
        low, high = axes.dataLim.intervaly
        if metric == "perplexity" and low > 0 and high > 20 * low:
            axes.set_yscale("log")
            axes.set_ylim(low / 1.2, min(high * 1.2, 1e12))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        if by_step:
            _mark_stages(axes, runs)
    return Chart(_TITLES[metric], "Solid: training. Dashed: validation.", output.getvalue())


def _throughput_chart(runs: Sequence[Run]) -> Optional[Chart]:
    if not any(line["tokens_per_second"] for run in runs for line in run.of("step")):
        return None
    output = io.BytesIO()
    with _axes(output, "step") as axes:
        for index, run in enumerate(runs):
            _plot_steps(axes, run, "tokens_per_second", _color(runs, index))
        axes.set_ylim(bottom=0)
        _mark_stages(axes, runs)
    return Chart("Tokens a second", "Over all workers, without padding.", output.getvalue())


def _rate_chart(runs: Sequence[Run]) -> Optional[Chart]:
    if not any(run.of("parts") for run in runs):
        return None
    output = io.BytesIO()
    with _axes(output, "step") as axes:
        for index, run in enumerate(runs):
            lines = run.of("parts")
            for part in lines[0]["rates"] if lines else []:
                rates = [line["rates"][part] or math.nan for line in lines]
                axes.plot([line["step"] for line in lines], rates, color=_color(runs, index), lw=1)
        axes.yaxis.set_major_formatter("{x:.2g}")
        axes.set_ylim(bottom=0)
        _mark_stages(axes, runs)
    return Chart("Learning rates", "A line for each part, while it trains.", output.getvalue())


def _drift_chart(run: Run, highest: float) -> Chart:
    import matplotlib
    from matplotlib.colors import LogNorm

    lines = run.of("parts")
    parts = list(lines[0]["drift"])
    moved = np.ma.masked_equal([[line["drift"][part] for line in lines] for part in parts], 0)
    output = io.BytesIO()
    with _axes(output, "step", max(2.9, 0.9 + 0.16 * len(parts))) as axes:
        mesh = axes.pcolormesh(
            [0, *(line["step"] for line in lines)],
            np.arange(len(parts) + 1),
            np.ma.masked_invalid(moved),
            cmap=matplotlib.colormaps["viridis"].with_extremes(bad="#e6e6e6"),
            norm=LogNorm(highest / 1000, highest),
            rasterized=True,
        )
        axes.set_yticks(np.arange(len(parts)) + 0.5, parts, fontsize=8)
        axes.figure.colorbar(mesh, format="{x:g}").minorticks_off()
    note = "Distance from the starting weights, as a share of their norm. Grey: not moved."
    return Chart(f"Movement of each part: {run.name}", note, output.getvalue())


def draw_charts(runs: Sequence[Run]) -> list[Chart]:
    charts = [_metric_chart(runs, metric) for metric in _TITLES]
    charts += [_rate_chart(runs), _throughput_chart(runs)]
    distances = [d for run in runs for line in run.of("parts") for d in line["drift"].values()]
    highest = max(filter(math.isfinite, distances), default=0) or 1.0
    charts += [_drift_chart(run, highest) for run in runs if run.of("parts")]
    return [chart for chart in charts if chart is not None]
