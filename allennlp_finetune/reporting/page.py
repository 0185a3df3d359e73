"""The report as one HTML page, with no script and nothing to fetch."""

import base64
from html import escape
from typing import Any, Sequence

from allennlp_finetune.reporting.charts import Chart, color_of, draw_charts
from allennlp_finetune.reporting.runs import Run

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 1320px; margin: 0 auto; padding: 12px 16px; overflow-wrap: anywhere; }
h1 { font-size: 1.4em; } h2 { font-size: 1em; margin: 0; }
p { margin: 0 0 4px; color: #555; font-size: .88em; }
.charts { display: grid; gap: 20px 24px; margin: 20px 0;
          grid-template-columns: repeat(auto-fill, minmax(min(360px, 100%), 1fr)); }
figure { margin: 0; } img { width: 100%; }
.wide { overflow-x: auto; margin-bottom: 8px; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 2px 20px 2px 0; text-align: left; border-bottom: 1px solid #e2e2e2;
         overflow-wrap: break-word; }
tbody th { font-weight: normal; color: #555; }
.key { display: inline-block; width: .8em; height: .8em; margin-right: .4em; border-radius: 2px; }
pre { background: #f5f5f5; padding: 10px; overflow-x: auto; font-size: .85em; }
summary { cursor: pointer; }
"""
_HEADLINES = ("perplexity", "accuracy", "f1-measure-overall", "loss")


def _number(value: Any) -> str:
    return f"{value:,.4g}" if isinstance(value, float) and abs(value) < 1e3 else _large(value)


def _large(value: Any) -> str:
    if isinstance(value, (int, float)):
        return f"{value:,.0f}" if abs(value) < 1e12 else f"{value:.3g}"
    return "" if value is None else str(value)


def _status(run: Run) -> str:
    if run.is_finished:
        return "finished"
    if not run.of("step"):
        return "running or stopped"
    total = run.of("run")[-1]["total_steps"]
    return f"at step {run.of('step')[-1]['step']:,}" + (f" of {total:,}" if total else "")


def _table(runs: Sequence[Run], rows: dict[str, list[str]]) -> str:
    names = "".join(
        f'<th><span class="key" style="background:{color_of(index)}"></span>{escape(run.name)}</th>'
        for index, run in enumerate(runs)
    )
    body = "".join(
        f"<tr><th>{escape(label)}</th>{''.join(f'<td>{escape(c)}</td>' for c in cells)}</tr>"
        for label, cells in rows.items()
    )
    head = f"<thead><tr><td></td>{names}</tr></thead>"
    return f'<div class="wide"><table>{head}<tbody>{body}</tbody></table></div>'


def _metric_rows(runs: Sequence[Run], keys: Sequence[str]) -> dict[str, list[str]]:
    return {
        key.replace("_", " "): [_number(run.metrics.get(key)) for run in runs]
        for key in keys
        if any(key in run.metrics for run in runs)
    }


def _figure(chart: Chart) -> str:
    # As an image, nothing inside the SVG can act on the page.
    source = "data:image/svg+xml;base64," + base64.b64encode(chart.svg).decode()
    title = escape(chart.title)
    return (
        f"<figure><h2>{title}</h2><p>{escape(chart.note)}</p>"
        f'<img alt="{title}" src="{source}"></figure>'
    )


def render_page(runs: Sequence[Run]) -> str:
    # Each run is summed up by the first of these metrics that it has.
    chosen = dict.fromkeys(
        next((name for name in _HEADLINES if run.has_metric(name)), "loss") for run in runs
    )
    prefixes = ("initial_validation", "best_validation", "test")
    headlines = [f"{prefix}_{name}" for name in chosen for prefix in prefixes]
    headlines += ["best_epoch", "best_step"]
    summary = {"status": [_status(run) for run in runs], **_metric_rows(runs, headlines)}
    every_metric = _metric_rows(runs, sorted({key for run in runs for key in run.metrics}))
    notes = [
        f"{run.name} has no record of its steps, so only its epochs are drawn. The finetune "
        "trainer keeps one, and so does the callback record_run."
        for run in runs
        if not run.has_record
    ]
    if any(run.of("stage") for run in runs):
        notes.append("A dotted line marks the start of an unfreezing stage.")
    title = escape(", ".join(run.name for run in runs))
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<link rel="icon" href="data:,"><title>{title}</title><style>{_STYLE}</style>',
            "</head><body><h1>Training report</h1>",
            _table(runs, summary),
            *(f"<p>{escape(note)}</p>" for note in notes),
            f'<div class="charts">{"".join(map(_figure, draw_charts(runs)))}</div>',
            f"<details><summary>All metrics</summary>{_table(runs, every_metric)}</details>",
            *(
                f"<details><summary>Config of {escape(run.name)}</summary>"
                f"<pre>{escape(run.config)}</pre></details>"
                for run in runs
            ),
            "</body></html>\n",
        ]
    )
