"""How much each batch counts, in a step's gradient and in an epoch's loss."""

from dataclasses import dataclass
from typing import Mapping, Optional

import torch
from allennlp.data import TensorDict

from allennlp_finetune.training.parallel import workers


def _instance_count(batch: object) -> Optional[int]:
    if isinstance(batch, Mapping):
        return next(filter(None, map(_instance_count, batch.values())), None)
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.dim() > 0 else None
    return len(batch) if isinstance(batch, (list, tuple)) else None


def batch_weight(batch: TensorDict, outputs: Mapping[str, torch.Tensor]) -> float:
    """What the batch's loss is a mean over: the model's `num_tokens`, or else its instances."""
    if "num_tokens" in outputs:
        return float(outputs["num_tokens"])
    return float(_instance_count(batch) or 1)


def input_tokens(batch: object) -> int:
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

    def __init__(self, batch_count: int) -> None:
        self._batch_count = batch_count
        self._losses: list[tuple[torch.Tensor, float]] = []
        self._guess: Optional[float] = None

    def add(self, loss: torch.Tensor, weight: float) -> float:
        """Count a batch, and return the factor for its gradient."""
        if self._guess is None:
            first = workers.total([weight])[0] / workers.worker_count()
            self._guess = max(1.0, first * self._batch_count)
        # Read later, since reading it now would keep a GPU waiting before the backward pass.
        self._losses.append((loss.detach(), weight))
        return weight / self._guess

    def finish(self, tokens: float) -> tuple[Totals, float]:
        """The totals of all workers, and the factor that makes DDP's average the true mean."""
        loss = sum(loss.item() * weight for loss, weight in self._losses)
        weight = sum(weight for _, weight in self._losses)
        loss, weight, tokens = workers.total([loss, weight, tokens])
        guess = (self._guess or 1.0) * workers.worker_count()
        return Totals(loss, weight, tokens, steps=1), guess / weight if weight else 1.0
