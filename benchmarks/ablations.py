"""What each ingredient of the shipped recipe adds: the score and the time without it."""

import argparse
import json
from pathlib import Path

from allennlp.common.util import JsonDict
from tabulate import tabulate

from benchmarks.recipe import OUR_RESULTS, SEEDS, TASKS, outcome
from benchmarks.task_results import Results, processor

WITHOUT: dict[str, JsonDict] = {
    # The body keeps its epochs and its warm-up.
    "The head's stage": {
        "trainer.num_epochs": 3,
        "trainer.learning_rate_scheduler": {"type": "cosine_annealing", "warmup_steps": 50},
        "trainer.callbacks": [{"type": "export_transformer"}],
    },
    "The cache": {"trainer.cache_frozen": False, "trainer.frozen_in_eval_mode": True},
    "The rates by part": {"trainer.optimizer.base.lr": 3e-4},
    "Label smoothing": {"model.label_smoothing": 0.0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the tasks' folders")
    parser.add_argument("--task", choices=TASKS, default=TASKS[0])
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument(
        "--results", type=Path, default=OUR_RESULTS, help="delete it after a change"
    )
    args = parser.parse_args()
    results, command = Results(args.results, args.data), ["benchmarks.task_recipe", args.task]
    rows = [["Nothing", outcome(results, command, args.seeds)]]
    for name, overrides in WITHOUT.items():
        changed = [*command, "--overrides", json.dumps(overrides)]
        rows.append([name, outcome(results, changed, args.seeds)])
    print(tabulate(rows, ["Taken away", args.task], "github"))
    print(f"Test scores with their standard errors, and median times on {processor()}.")


if __name__ == "__main__":
    main()
