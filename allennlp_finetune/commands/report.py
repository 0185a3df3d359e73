"""`allennlp report RUN_DIR... -o FILE`."""

import argparse
import importlib.util
import sys
from pathlib import Path
from typing import Any

from allennlp.commands import Subcommand

from allennlp_finetune.atomic import atomically
from allennlp_finetune.registration import register
from allennlp_finetune.reporting.page import render_page
from allennlp_finetune.reporting.runs import RunError, load_runs


def _run(args: argparse.Namespace) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        sys.exit("allennlp report needs matplotlib. Install it with: pip install matplotlib")
    if args.output.is_dir():
        sys.exit(f"allennlp report: -o is the folder {args.output}; name a file.")
    try:
        page = render_page(load_runs(args.runs))
    except RunError as error:
        sys.exit(f"allennlp report: {error}")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with atomically(args.output) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
    print(f"Wrote {args.output}")


@register(Subcommand, "report")
class Report(Subcommand):
    def add_subparser(self, parser: Any) -> argparse.ArgumentParser:
        summary = "Draw one or more runs, finished or not, on one self-contained HTML page."
        subparser = parser.add_parser(self.name, description=summary, help=summary)
        subparser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
        subparser.add_argument(
            "-o", "--output", type=Path, default=Path("report.html"), help="the file to write"
        )
        subparser.set_defaults(func=_run)
        return subparser
