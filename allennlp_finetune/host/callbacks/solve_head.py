"""The `solve_head` callback."""

import logging
import math
from pathlib import Path
from typing import Iterator, Optional, Sequence

import torch
from allennlp.common import Tqdm
from allennlp.common.util import JsonDict
from allennlp.data import DataLoader, Instance
from allennlp.training import GradientDescentTrainer
from allennlp.training.callbacks import TrainerCallback
from torch import Tensor

from allennlp_finetune.base import workers
from allennlp_finetune.base.console import number
from allennlp_finetune.base.registration import register, require
from allennlp_finetune.base.seeding import preserved_random_state
from allennlp_finetune.base.transfer import to_device
from allennlp_finetune.data.batches import batches_by_length
from allennlp_finetune.data.splitting import parse_split, spread_places
from allennlp_finetune.host.callbacks.fold_trials import FoldTrials
from allennlp_finetune.host.callbacks.on_head import HeadCallback
from allennlp_finetune.host.callbacks.unfreeze import GradualUnfreeze
from allennlp_finetune.host.trainer.view import TrainerView
from allennlp_finetune.reporting.runs import SUSPECTS_FILE
from allennlp_finetune.tasks.classifier import held_out as of_classifier
from allennlp_finetune.tasks.classifier.model import TransformerClassifier
from allennlp_finetune.tasks.labelled.calibration import Calibration, best_scale, coverage
from allennlp_finetune.tasks.labelled.head_rows import HeadRows
from allennlp_finetune.tasks.labelled.solving import Solution, solve
from allennlp_finetune.tasks.tagger import held_out as of_tagger
from allennlp_finetune.tasks.tagger.model import TransformerTagger

logger = logging.getLogger(__name__)

# A solved head is steep, so at its full size each step of the blocks would throw its answers about.
_SOFTENING = 0.2
# A tagger has features for each token. A sample is enough for a head that steps will improve.
_MOST_TOKENS, _MOST_TOKENS_BEFORE_STEPS = 2**20, 2**15
# With fewer rows, chance would decide a trial.
_FEWEST_TO_TRY = 24


def _place(instance: Instance) -> tuple[int, str, int, int]:
    example = instance["examples"].example
    return len(instance["input_ids"]), example.file, example.record, example.window


@register(TrainerCallback, "solve_head")
class SolveHead(HeadCallback):
    """Before the first step, fits the output layer to the features of the untouched model."""

    name = "solve_head"

    def __init__(
        self, serialization_dir: str, patience: Optional[int] = None, cross_validate: bool = False
    ) -> None:
        super().__init__(serialization_dir)
        require(patience is None or patience >= 0, "patience", patience, "a number from 0")
        expected = "left out beside 'cross_validate'"
        require(patience is None or not cross_validate, "patience", patience, expected)
        self._patience, self._cross_validates = patience, cross_validate
        self._may_be_the_result, self._is_sampled = cross_validate or patience == 0, False
        #: For metrics.json.
        self._found: JsonDict = {}
        #: Where cross-validation chose the steps: their calibration, and the head before it.
        self._tried: JsonDict = {}

    def attach(self, view: TrainerView) -> None:
        super().attach(view)
        if self._patience and view.loaders.validation is None:
            raise self.refusal("validation data for its 'patience'", "Add that, or remove the key.")
        if self._cross_validates and (
            view.loaders.validation is not None
            or workers.worker_count() > 1
            or view.callbacks_of(GradualUnfreeze)
        ):
            need = "one worker, without validation data or gradual_unfreeze"
            fix = "Use 'patience' in its place. `fit` does, if it is given --validation."
            raise self.refusal(f"{need}, to 'cross_validate'", fix)
        self.loop.state.is_called_off = self._patience == 0

    def _instances(self, loader: DataLoader) -> list[Instance]:
        """By length, and in an order that no shuffling changes."""
        instances = sorted(loader.iter_instances(), key=_place)
        most = _MOST_TOKENS if self._may_be_the_result else _MOST_TOKENS_BEFORE_STEPS
        tokens = workers.worker_count() * sum(len(one["input_ids"]) for one in instances)
        if isinstance(self.model, TransformerClassifier) or tokens <= most:
            return instances
        if self._cross_validates:
            fix = "Add validation data, and use 'patience' in its place."
            raise self.refusal(f"at most {most:,} tokens to 'cross_validate', not {tokens:,}", fix)
        self._is_sampled = True
        places = spread_places(len(instances), math.ceil(len(instances) * most / tokens))
        return [instances[place] for place in sorted(places)]

    def _batches_of_features(self, instances: Sequence[Instance]) -> Iterator[HeadRows]:
        loop = self.loop
        self.model.eval()
        for _, batch in batches_by_length(instances):
            with torch.no_grad(), loop.cache.serving(), loop.stepper.autocast(loop.loaders.device):
                rows = self.model.head_features(to_device(batch, loop.loaders.device))
            yield rows

    def _features(self, loader: DataLoader) -> HeadRows:
        parts = []
        with preserved_random_state():
            instances = self._instances(loader)
            with Tqdm.tqdm(desc="computing features", total=len(instances), unit=" rows") as bar:
                for rows in self._batches_of_features(instances):
                    parts.append(rows)
                    bar.update(len(rows.examples))
                    if workers.worker_count() == 1:
                        self.loop.stops.stop_if_wanted()
        return self.of_all_workers(parts)

    @torch.no_grad()
    def _logits(self, features: HeadRows) -> HeadRows:
        logits = self.layer(features.values.to(self.layer.weight))
        return features._replace(values=logits.float().cpu())

    def _set_head(self, weight: Tensor, bias: Tensor, calibration: Calibration) -> None:
        own = {"bias": bias} if self.layer.bias is not None else {}
        self.layer.load_state_dict({"weight": weight, **own})
        calibration.fold_into(self.layer)

    def _score(self, held_out: HeadRows) -> tuple[str, float]:
        if isinstance(self.model, TransformerClassifier):
            return of_classifier.scores_of(held_out, self.model)
        assert isinstance(self.model, TransformerTagger)
        with preserved_random_state():
            instances = self._instances(self.loop.loaders.training)
        return of_tagger.scores_of(held_out, self.model, instances)

    def _note_scores(self, held_out: HeadRows, name: str, score: float) -> None:
        self._found = {f"cross_validation_{name}": score}
        if isinstance(self.model, TransformerClassifier) and self.model.problem == "single_label":
            self._found["coverage"] = coverage(held_out)

    def fit_before_steps(self) -> bool:
        rows, layer, model = self._features(self.loop.loaders.training), self.layer, self.model
        # A tagger's score needs every window of a text, and one worker to hold them.
        has_all = not self._is_sampled and workers.worker_count() == 1
        is_unvalidated = self._may_be_the_result and self.loop.loaders.validation is None
        is_scored = isinstance(model, TransformerClassifier) or (has_all and is_unvalidated)
        has_bias = layer.bias is not None
        solution = solve(rows, layer.out_features, has_bias, scores_all_rows=is_scored)
        calibration = Calibration.of(solution.held_out.at(solution.is_fair), has_bias)
        # Workers with other thread counts round differently, and all must have the same head.
        weight, bias, calibration = workers.gather((*solution[:2], calibration))[0]
        self._set_head(weight, bias, calibration)
        said = f"Solved the head on {len(rows.examples):,} rows."
        if not (is_scored and solution.is_fair.any()):
            logger.info(said)
            if is_scored and self.loop.loaders.validation is None:
                logger.warning(
                    "No label has two different texts to cross-validate with, so the head has no "
                    "score and is not calibrated. Add more rows."
                    + " The blocks stay frozen."
                    * self._cross_validates
                )
            self.loop.state.is_called_off |= self._cross_validates
            return True
        held_out = calibration.applied_to(solution.held_out)
        name, score = self._score(held_out)
        self._note_scores(held_out, name, score)
        logger.info(f"{said} By cross-validation, {name} is {number(score)}.")
        if isinstance(model, TransformerClassifier):
            self._write_suspects(held_out, solution.is_fair, model)
        if self._cross_validates:
            self._try_steps(rows, solution, calibration, is_perfect=score == (name != "mse"))
            self._set_head(weight, bias, calibration)
        return True

    def _try_steps(
        self, rows: HeadRows, solution: Solution, of_head: Calibration, is_perfect: bool
    ) -> None:
        def start_from(weight: Tensor, bias: Tensor) -> None:
            self._set_head(weight, bias, of_head)
            self.prepare_for_steps()

        def logits_of(instances: Sequence[Instance]) -> HeadRows:
            return self._logits(HeadRows.joined(list(self._batches_of_features(instances))))

        if is_perfect or len(rows.values) < _FEWEST_TO_TRY:
            why = "Nothing can beat that" if is_perfect else "The rows are too few to show a gain"
            logger.info(f"{why}, so the blocks stay frozen.")
            self.loop.state.is_called_off = True
            return
        with preserved_random_state():
            steps = self.view.length(counted=True).steps or 0
            instances = self._instances(self.loop.loaders.training)
            trials = FoldTrials(self.loop, steps, instances, start_from, logits_of)
            solved, trained = trials.run(rows, solution)
        # Here the score turns on a row or two, so it misses gains that the loss shows.
        loss_before, loss_after = (best_scale(one)[1] for one in (solved, trained))
        calibration = Calibration.of(trained, self.layer.bias is not None)
        solved, trained = of_head.applied_to(solved), calibration.applied_to(trained)
        (name, before), (_, after) = map(self._score, (solved, trained))
        pays = after < before if name == "mse" else after > before or loss_after < loss_before
        verdict = "train on all rows" if pays else "stay frozen"
        losses = f" and the loss from {number(loss_before)} to {number(loss_after)}"
        logger.info(
            f"On {len(trained.examples):,} held-out rows, training the blocks takes {name} from "
            f"{number(before)} to {number(after)}{losses * (name != 'mse')}, so they {verdict}."
        )
        self.loop.state.is_called_off = not pays
        self._tried = calibration._asdict() if pays else {}
        if pays:
            self._note_scores(trained, name, after)

    def _write_suspects(
        self, rows: HeadRows, is_fair: Tensor, model: TransformerClassifier
    ) -> None:
        """With the validation rows, where they are the other side of the user's file."""
        loaders = self.loop.loaders
        if parse_split(getattr(loaders.validation, "data_path", None))[1]:
            assert loaders.validation is not None
            other = self._logits(self._features(loaders.validation))
            is_seen = torch.ones(len(other.values), dtype=torch.bool)
            if model.problem == "single_label":
                is_seen = torch.isin(other.targets, rows.targets)
            is_fair = torch.cat([is_fair, is_seen])
            rows = HeadRows.joined([rows, other])
        if self.view.is_primary:
            path = Path(self.serialization_dir, SUSPECTS_FILE)
            of_classifier.write_suspects(
                path, rows, is_fair, model, getattr(loaders.training, "reader", None)
            )

    def prepare_for_steps(self) -> None:
        if self.model.problem != "regression":
            Calibration(_SOFTENING, torch.zeros(self.layer.out_features)).fold_into(self.layer)

    def _stop_unless_steps_gain(self) -> None:
        state = self.loop.state
        has_had_its_chance = self._patience and state.validation_count > self._patience
        if has_had_its_chance and state.metrics.get("best_step") == 0 and not state.is_called_off:
            logger.info("Training the blocks has not beaten the solved head, so the run stops.")
            state.is_called_off = True

    def on_start(
        self, trainer: GradientDescentTrainer, is_primary: bool = True, **kwargs: object
    ) -> None:
        super().on_start(trainer, is_primary, **kwargs)
        self._stop_unless_steps_gain()

    def on_validation(self, trainer: GradientDescentTrainer, **kwargs: object) -> None:
        self._stop_unless_steps_gain()

    def on_epoch(self, trainer: GradientDescentTrainer, *args: object, **kwargs: object) -> None:
        if self._tried:
            self._tried["head"] = self.copy_of_head()

    def adjust_best_weights(self) -> bool:
        metrics, tried = self.loop.state.metrics, self._tried
        is_the_result = bool(tried) or metrics.get("best_step") == 0
        for key, value in self._found.items():
            if key != "coverage" or is_the_result:
                metrics.setdefault(key, value)
        if tried:
            self.layer.load_state_dict(tried["head"])
            Calibration(tried["scale"], tried["thresholds"]).fold_into(self.layer)
        return bool(tried)

    def state_dict(self) -> JsonDict:
        return {
            "format": 1,
            "found": self._found,
            **({"tried": self._tried} if self._tried else {}),
        }

    def load_state_dict(self, state_dict: JsonDict) -> None:
        self._found, self._tried = state_dict["found"], state_dict.get("tried", {})
