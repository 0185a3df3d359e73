"""Fits an output layer to fixed features, with an L2 penalty that cross-validation chooses."""

import itertools
import unicodedata
from typing import NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from allennlp_finetune.tasks.labelled.calibration import best_scale
from allennlp_finetune.tasks.labelled.head_rows import HeadRows

# scikit-learn's C, for features of unit length.
_FREEDOMS, _USUAL_FREEDOM = (1.0, 10.0, 100.0, 1e3, 1e4), 100.0
_MOST_ITERATIONS, _TOLERANCE = 50, 1e-5
_CHUNK_LOGITS = 2**21
# From this many rows one fold is enough to choose the penalty. From this many logits, two folds
# take the place of five.
_MANY_ROWS, _MANY_LOGITS, FOLDS = 2000, 2e7, 5


class Solution(NamedTuple):
    weight: Tensor
    bias: Tensor
    #: Logits from heads that were fitted without these rows.
    held_out: HeadRows
    #: Of those rows, the ones whose label such a head had seen.
    is_fair: Tensor
    #: Each row's fold, and by fold the weight and the bias that were fitted without it.
    folds: Tensor
    heads: dict[int, tuple[Tensor, Tensor]]


def _letters(texts: Sequence[str]) -> str:
    """Without what near copies differ in: spaces, punctuation, case and accents."""
    marked = unicodedata.normalize("NFKD", "".join(texts)).casefold()
    kept = [one for one in marked if not (one.isspace() or unicodedata.combining(one))]
    return "".join([one for one in kept if unicodedata.category(one)[0] != "P"] or kept)


def folds_of(rows: HeadRows, count: int) -> Tensor:
    """Each label is spread evenly, and examples that the model may not tell apart stay together."""
    examples = rows.examples
    order = sorted(range(len(examples)), key=lambda index: tuple(examples[index].labels or ()))
    fold_of: dict[tuple[object, ...], int] = {}
    folds, turns = [0] * len(examples), itertools.cycle(range(count))
    for index in order:
        example = examples[index]
        # The windows of one text share its names.
        keys: list[tuple[object, ...]] = [(example.file, example.record)] * (example.windows > 1)
        keys.append((_letters(example.inputs),))
        known = [fold_of[key] for key in keys if key in fold_of]
        folds[index] = known[0] if known else next(turns)
        fold_of.update({key: folds[index] for key in keys if key not in fold_of})
    return torch.tensor(folds)[rows.owners]


class _Solver:
    """Works on the features' principal axes, each scaled by about the loss's curvature there."""

    def __init__(self, rows: HeadRows, outputs: int, has_bias: bool) -> None:
        self._mean = rows.values.mean(0) * has_bias
        centred = rows.values - self._mean
        variances, axes = torch.linalg.eigh((centred.T @ centred).double() / len(centred))
        total = float(variances.sum()) or 1.0
        self._axes = (axes / total**0.5).float()
        # The last column is for the bias.
        self._variances = torch.cat([variances.clamp(min=0) / total, torch.ones(1)]).float()
        values = torch.nn.functional.pad(centred @ self._axes, (0, 1), value=float(has_bias))
        self.rows, self._outputs = rows._replace(values=values), outputs

    @torch.enable_grad()
    def fit(self, rows: HeadRows, freedom: float, start: Optional[Tensor] = None) -> Tensor:
        """(width + 1, outputs)"""
        count, size = max(1, len(rows.values)), max(1, _CHUNK_LOGITS // self._outputs)
        penalties = torch.full_like(self._variances, 1 / (freedom * count))
        penalties[-1] /= 1000  # enough to keep the bias of a label with no row finite
        curvature = 1.0 if rows.problem == "regression" else 0.2 / self._outputs
        steps = (curvature * self._variances + penalties).rsqrt()[:, None]
        free = torch.zeros(len(steps), self._outputs) if start is None else start / steps
        optimizer = torch.optim.LBFGS(
            [free.requires_grad_()],
            max_iter=_MOST_ITERATIONS,
            tolerance_change=_TOLERANCE,
            history_size=8,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            weights = (free.detach() * steps).requires_grad_()
            total = (weights.square().sum(1) @ penalties) / 2
            total.backward()
            for first in range(0, len(rows.values), size):
                chunk = rows.at(slice(first, first + size))
                loss = chunk.summed_loss(chunk.values @ weights) / count
                loss.backward()
                total = total.detach() + loss.detach()
            assert weights.grad is not None
            free.grad = weights.grad * steps
            return total.detach()

        optimizer.step(objective)
        return free.detach() * steps

    def for_features(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        weight = (self._axes @ weights[:-1]).T
        return weight, weights[-1] - weight @ self._mean

    def held_out(self, folds: Tensor, heads: dict[int, Tensor]) -> tuple[HeadRows, Tensor]:
        parts, are_fair = [], []
        for fold, weights in heads.items():
            own = self.rows.at(folds == fold)
            parts.append(own._replace(values=own.values @ weights))
            is_fair = torch.full((len(own.values),), bool((folds != fold).any()))
            if own.problem == "single_label":
                is_fair = torch.isin(own.targets, self.rows.targets[folds != fold])
            are_fair.append(is_fair)
        owners = torch.cat([part.owners for part in parts])
        whole = HeadRows.joined([part._replace(examples=()) for part in parts])
        return whole._replace(owners=owners, examples=self.rows.examples), torch.cat(are_fair)


def solve(rows: HeadRows, outputs: int, has_bias: bool, scores_all_rows: bool) -> Solution:
    """Without `scores_all_rows`, only the folds that choose the penalty are held out."""
    solver, count = _Solver(rows, outputs, has_bias), len(rows.values)
    folds = folds_of(rows, FOLDS if count * outputs < _MANY_LOGITS else 2)
    numbers = folds.unique().tolist()

    def fit_without(fold: int, freedom: float, start: Optional[Tensor]) -> Tensor:
        return solver.fit(solver.rows.at(folds != fold), freedom, start)

    choosing = numbers[: 1 if count >= _MANY_ROWS else None]
    freedom, lowest, heads = _USUAL_FREEDOM, float("inf"), dict[int, Tensor]()
    for candidate in _FREEDOMS:
        tried = {fold: fit_without(fold, candidate, heads.get(fold)) for fold in choosing}
        held_out, is_fair = solver.held_out(folds, tried)
        # After a temperature, or the loss would favour whichever head is the most confident.
        if not is_fair.any() or (loss := best_scale(held_out.at(is_fair))[1]) >= lowest:
            break
        freedom, lowest, heads = candidate, loss, tried
    for fold in numbers if scores_all_rows else choosing:
        if fold not in heads:
            heads[fold] = fit_without(fold, freedom, None)
    weights = solver.fit(solver.rows, freedom, torch.stack(list(heads.values())).mean(0))
    by_fold = {fold: solver.for_features(one) for fold, one in heads.items()}
    return Solution(*solver.for_features(weights), *solver.held_out(folds, heads), folds, by_fold)
