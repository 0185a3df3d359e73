"""What sets runs apart, and which of them are one experiment under several seeds."""

import json
from dataclasses import dataclass
from typing import Iterator, Optional, Sequence

import numpy as np

from allennlp_finetune.reporting.runs import Run

_SEEDS = ("random_seed", "numpy_seed", "pytorch_seed")


def _leaves(value: object, path: str) -> Iterator[tuple[str, str]]:
    """Keys are dotted, as `--overrides` takes them."""
    is_list_of_parts = isinstance(value, list) and any(isinstance(one, dict) for one in value)
    if value and (isinstance(value, dict) or is_list_of_parts):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):  # type: ignore[arg-type]
            yield from _leaves(item, f"{path}.{key}" if path else str(key))
    else:
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        yield path, json.dumps(whole, ensure_ascii=False)


def settings_of(run: Run) -> dict[str, str]:
    try:
        return dict(_leaves(json.loads(run.config), ""))
    except ValueError:  # being written
        return {"config.json": f"unreadable in {run.name}"}


def _lengths(run: Run) -> list[Optional[int]]:
    """One config gives other ones on other data, and a run that was made longer has several."""
    return list(dict.fromkeys(line.get("total_steps") for line in run.of("run")))


@dataclass
class Experiment:
    """Finished runs that differ only by seed, or else one run."""

    runs: list[Run]

    @property
    def name(self) -> str:
        return ", ".join(run.name for run in self.runs)

    @property
    def settings(self) -> dict[str, str]:
        return {key: v for key, v in settings_of(self.runs[0]).items() if key not in _SEEDS}

    def summed_up(self, metric: str) -> tuple[object, Optional[float]]:
        """The mean and the standard deviation, or else the one value that there is."""
        values = [run.metrics.get(metric) for run in self.runs]
        numbers = np.array([value for value in values if isinstance(value, (int, float))])
        if len(numbers) < max(2, len(values)):
            return values[0] if len(set(map(repr, values))) == 1 else None, None
        return float(numbers.mean()), float(numbers.std(ddof=1))

    def takes(self, run: Run) -> bool:
        """A repeat of a seed is no new sample, and would make the spread look small."""
        seeds = [[settings_of(one).get(key) for key in _SEEDS] for one in (run, *self.runs)]
        is_finished = run.is_finished and self.runs[0].is_finished
        is_alike = Experiment([run]).settings == self.settings
        # A seed that the run never drew from, or the default written out, changes nothing.
        losses = {one.metrics.get("training_loss") for one in self.runs} - {None}
        is_new = seeds[0] not in seeds[1:] and run.metrics.get("training_loss") not in losses
        return is_finished and is_alike and is_new and _lengths(run) == _lengths(self.runs[0])


def experiments_of(runs: Sequence[Run]) -> list[Experiment]:
    experiments: list[Experiment] = []
    for run in runs:
        found = next((one for one in experiments if one.takes(run)), None)
        if found is None:
            experiments.append(Experiment([run]))
        else:
            found.runs.append(run)
    return experiments


def differing_settings(experiments: Sequence[Experiment]) -> dict[str, list[str]]:
    """For each key, its value in each experiment. A folded one lists its seeds."""
    each = [[settings_of(run) for run in one.runs] for one in experiments]
    every = [settings for runs in each for settings in runs]
    return {
        key: [", ".join(dict.fromkeys(run.get(key, "not set") for run in runs)) for runs in each]
        for key in sorted({key for settings in every for key in settings})
        if len({settings.get(key) for settings in every}) > 1
    }
