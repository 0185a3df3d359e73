"""How much each batch counts, in a step's gradient and in an epoch's loss."""

from dataclasses import dataclass
from typing import Mapping, Optional, Sequence

import torch
from allennlp.data import TensorDict

from allennlp_finetune.training.parallel import workers
from allennlp_finetune.transfer import Number, on_host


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


def likely_weight(batch: TensorDict) -> float:
    """About what `batch_weight` will be, from the batch alone."""
    if torch.is_tensor(batch.get("target_mask")):
        return float(on_host(batch["target_mask"]).count_nonzero())
    return float(input_tokens(batch) if "word_positions" in batch else _instance_count(batch) or 1)


def input_tokens(batch: object) -> int:
    """The tokens in a batch, less padding, by the masks that AllenNLP's text fields have."""
    if not isinstance(batch, Mapping):
        return 0
    for name in ("attention_mask", "wordpiece_mask", "mask"):
        if torch.is_tensor(batch.get(name)):
            return int(on_host(batch[name]).count_nonzero())
    if torch.is_tensor(batch.get("tokens")):
        return int(on_host(batch["tokens"]).count_nonzero())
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

    def __init__(self, batch_count: int, agreed_weight: Optional[float] = None) -> None:
        """Several workers need one guess, and so agree beforehand on a batch's likely weight."""
        self._batch_count, self._first_weight = batch_count, agreed_weight
        self._losses: list[tuple[torch.Tensor, float]] = []
        self.totals_of_others: list[float] = []

    @property
    def _guess(self) -> float:
        return max(1.0, (self._first_weight or 0) * self._batch_count)

    def add(self, loss: torch.Tensor, weight: float) -> float:
        """Count a batch, and return the factor for its gradient."""
        if self._first_weight is None:
            self._first_weight = weight
        # Read later, since reading it now would keep a GPU waiting before the backward pass.
        self._losses.append((loss.detach(), weight))
        return weight / self._guess

    def finish(self, tokens: float, others: Sequence[Number] = ()) -> tuple[Totals, float]:
        """The totals of all workers, and the factor that makes DDP's average the true mean.

        It is a step's only exchange between workers, and its only wait for a GPU. So it also
        sums `others`, into `totals_of_others`.
        """
        own = sum(loss.double().reshape(()) * weight for loss, weight in self._losses)
        weight = sum(weight for _, weight in self._losses)
        loss, weight, tokens, *self.totals_of_others = workers.total([own, weight, tokens, *others])
        guess = self._guess * workers.worker_count()
        return Totals(loss, weight, tokens, steps=1), guess / weight if weight else 1.0
