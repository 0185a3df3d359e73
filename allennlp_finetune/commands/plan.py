"""`allennlp plan CONFIG`."""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from typing import Any, Union

from allennlp.commands import Subcommand
from allennlp.commands.train import TrainModel
from allennlp.common import Params
from allennlp.common.checks import ConfigurationError
from allennlp.common.util import prepare_environment
from allennlp.training import GradientDescentTrainer

from allennlp_finetune.commands.quiet import quietly
from allennlp_finetune.host import readers_of_first_worker
from allennlp_finetune.registration import register
from allennlp_finetune.reporting.plan_description import describe_plan
from allennlp_finetune.reporting.plan_table import format_plan


def plan_from_file(config: str, overrides: Union[str, dict[str, Any]] = "") -> dict[str, Any]:
    """Build all that `allennlp train` would, in a folder that is thrown away, and describe it."""
    params = Params.from_file(config, overrides)
    for key in ("evaluation", "include_in_archive"):
        params.params.pop(key, None)
    distributed = params.params.pop("distributed", None) or {}
    worker_count = len(distributed.get("cuda_devices") or [0]) * distributed.get("num_nodes", 1)
    prepare_environment(params)
    with tempfile.TemporaryDirectory() as folder:
        with readers_of_first_worker(worker_count):
            run = TrainModel.from_params(params, serialization_dir=folder, local_rank=0)
        if not isinstance(run.trainer, GradientDescentTrainer):
            raise ConfigurationError(
                f"The trainer is a {type(run.trainer).__name__}, which has no plan to show. "
                "Use the type 'finetune' or 'gradient_descent'."
            )
        return describe_plan(run.trainer, worker_count)


def _run(args: argparse.Namespace) -> None:
    with quietly("plan"), redirect_stdout(sys.stderr):
        plan = plan_from_file(args.config, args.overrides)
    print(json.dumps(plan, indent=2) if args.json else format_plan(plan))


@register(Subcommand, "plan")
class Plan(Subcommand):
    def add_subparser(self, parser: Any) -> argparse.ArgumentParser:
        summary = "Show what a config would train, at which rates and when, without training."
        subparser = parser.add_parser(self.name, description=summary, help=summary)
        subparser.add_argument("config", help="the training config")
        subparser.add_argument("-o", "--overrides", default="", help="as for `allennlp train`")
        subparser.add_argument("--json", action="store_true", help="print the plan as JSON")
        subparser.set_defaults(func=_run)
        return subparser
