"""How much each batch counts, in a step's gradient and in an epoch's loss."""

from dataclasses import dataclass
from typing import Any, Mapping, Optional

import torch

from allennlp_finetune.training.parallel import workers


def _instance_count(batch: Any) -> Optional[int]:
    if isinstance(batch, Mapping):
        return next(filter(None, map(_instance_count, batch.values())), None)
    is_sized = isinstance(batch, (list, tuple)) or (torch.is_tensor(batch) and batch.dim() > 0)
    return len(batch) if is_sized else None


def batch_weight(batch: Mapping[str, Any], outputs: Mapping[str, Any]) -> float:
    """What the batch's loss is a mean over: the model's `num_tokens`, or else its instances."""
    if "num_tokens" in outputs:
        return float(outputs["num_tokens"])
    return float(_instance_count(batch) or 1)


def input_tokens(batch: Any) -> int:
    """The tokens in a batch, less padding, by the masks that AllenNLP's text fields have."""
    if not isinstance(batch, Mapping):
        return 0
    for name in ("attention_mask", "wordpiece_mask", "mask"):
        if torch.is_tensor(batch.get(name)):
            return int(batch[name].count_nonzero())
    if torch.is_tensor(batch.get("tokens")):
        return int(batch["tokens"].count_nonzero())
    return sum(map(input_tokens, batch.values()))


@dataclass
class Totals:
    """Sums over a step, an epoch or a validation."""

    weighted_loss: float = 0.0
    weight: float = 0.0
    tokens: float = 0.0
    penalty: float = 0.0
    steps: float = 0.0
    seconds: float = 0.0

    def add(self, other: "Totals") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    @property
    def mean_penalty(self) -> float:
        return self.penalty / max(1, self.steps)

    @property
    def loss(self) -> float:
        return (self.weighted_loss / self.weight if self.weight else 0.0) + self.mean_penalty


class StepWeights:
    """Weights a step's batches before their total is known.

    Each gradient is scaled by weight / guess, where the guess assumes that all batches are like
    the first. That keeps it in the range that fp16 needs, and `finish` corrects the guess.
    """

    def __init__(self) -> None:
        self._own = Totals()
        self._guess: Optional[float] = None

    def add(self, loss: float, weight: float, tokens: float, turns_in_step: int) -> float:
        """Count a batch, and return the factor for its gradient."""
        if self._guess is None:
            first = workers.total([weight])[0] / workers.worker_count()
            self._guess = max(1.0, first * turns_in_step)
        self._own.add(Totals(loss * weight, weight, tokens))
        return weight / self._guess

    def finish(self) -> tuple[Totals, float]:
        """The totals of all workers, and the factor that makes DDP's average the true mean."""
        own = self._own
        loss, weight, tokens = workers.total([own.weighted_loss, own.weight, own.tokens])
        totals = Totals(loss, weight, tokens, steps=1)
        guess = (self._guess or 1.0) * workers.worker_count()
        return totals, guess / totals.weight if totals.weight else 1.0
