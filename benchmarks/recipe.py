"""The shipped classifier and tagger against the Trainer at its best, in score and processor time.

The Trainer's runs take hours, so their results are kept in `trainer_results.jsonl`.
"""

import argparse
import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from tabulate import tabulate

from benchmarks.recipe_picture import Panel, Point, draw
from benchmarks.task_results import Results, processor

TASKS = ("clinc150-20", "acl_arc", "wnut17")
SEEDS = (1, 2, 3)
RATES = ("3e-4", "1e-4")
OUR_RESULTS = "runs/recipe.jsonl"
#: A cheaper setting this near the best dev score is as good; 5 epochs this far ahead may need 10.
NEAR, FAR = 0.005, 0.02


@dataclass(frozen=True)
class Outcome:
    """Of one setting over all seeds. Scores are in points."""

    score: float
    standard_error: float
    seconds: float

    def __str__(self) -> str:
        error = f" ± {self.standard_error:.1f}" if self.standard_error else ""
        return f"{self.score:.1f}{error} in {self.seconds:.0f} s"

    def point(self, label: str) -> Point:
        return Point(label, self.seconds, self.score, self.standard_error)


def _seeded(command: Sequence[str], seed: int) -> list[str]:
    return [*command, "--seed", str(seed)]


def outcome(results: Results, command: Sequence[str], seeds: Sequence[int] = SEEDS) -> Outcome:
    commands = [_seeded(command, seed) for seed in seeds]
    scores = [100 * results.scores(command).test for command in commands]
    error = statistics.stdev(scores) / math.sqrt(len(scores)) if len(scores) > 1 else 0.0
    return Outcome(statistics.mean(scores), error, statistics.median(results.seconds(commands)))


def _trainer(task: str, rate: str, epochs: int) -> list[str]:
    return ["benchmarks.task_baseline", task, "--rate", rate, "--epochs", str(epochs)]


def best_setting(results: Results, task: str) -> tuple[str, int]:
    """The rate and epochs of the cheapest run near the best dev score, with the first seed."""

    def dev(rate: str, epochs: int) -> float:
        return results.scores(_seeded(_trainer(task, rate, epochs), SEEDS[0])).dev

    scores = {(rate, epochs): dev(rate, epochs) for epochs in (2, 5) for rate in RATES}
    rate = max(RATES, key=lambda rate: scores[rate, 5])
    if scores[rate, 5] - max(scores[other, 2] for other in RATES) > FAR:
        scores[rate, 10] = dev(rate, 10)
    near = [setting for setting in scores if scores[setting] >= max(scores.values()) - NEAR]
    return min(near, key=lambda setting: (setting[1], -scores[setting]))


def _trainer_points(results: Results, task: str, rate: str, epochs: int) -> list[Point]:
    """The best setting, and with the first seed its rate's shorter runs."""
    points = []
    for fewer in (count for count in (2, 5) if count < epochs):
        command = _seeded(_trainer(task, rate, fewer), SEEDS[0])
        seconds = statistics.median(results.seconds([command]))
        points.append(Point(f"{fewer} epochs", seconds, 100 * results.scores(command).test))
    return [*points, outcome(results, _trainer(task, rate, epochs)).point(f"{epochs} epochs")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the tasks' folders")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--only-trainer", action="store_true")
    parser.add_argument("--picture", type=Path, help="where to draw score against time")
    parser.add_argument(
        "--results", type=Path, default=OUR_RESULTS, help="ours; delete it after a change"
    )
    args = parser.parse_args()
    theirs = Results(Path(__file__).with_name("trainer_results.jsonl"), args.data)
    ours = Results(args.results, args.data)
    rows, ratios, panels = [], [], {}
    for task in args.tasks:
        rate, epochs = best_setting(theirs, task)
        baseline = outcome(theirs, _trainer(task, rate, epochs))
        rows.append([task, f"{rate}, {epochs} epochs", str(baseline)])
        if not args.only_trainer:
            recipe = outcome(ours, ["benchmarks.task_recipe", task])
            ratios.append(baseline.seconds / recipe.seconds)
            rows[-1] += [str(recipe), f"{ratios[-1]:.2f}x"]
            if args.picture:
                panels[task] = Panel(_trainer_points(theirs, task, rate, epochs), recipe.point(""))
    print(tabulate(rows, ["Task", "Its setting", "Trainer", "Ours", "Speed"], "github"))
    print(f"Test scores with their standard errors, and median times on {processor()}.")
    if ratios:
        print(f"The geometric mean of the speeds is {statistics.geometric_mean(ratios):.2f}x.")
    if panels:
        draw(panels, args.picture)


if __name__ == "__main__":
    main()
