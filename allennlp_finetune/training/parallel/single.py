"""Training in one process."""

from contextlib import nullcontext
from typing import ContextManager

import torch
from torch import Tensor

from allennlp_finetune.training.loop.gradients import total_norm
from allennlp_finetune.training.parallel.base import Parallel


class SingleProcess(Parallel):
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def no_sync(self) -> ContextManager[None]:
        return nullcontext()

    def gradient_norm(self, gradients: list[Tensor]) -> float:
        return total_norm(gradients)

    def state_dict(self) -> dict[str, Tensor]:
        return self._model.state_dict()

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:
        self._model.load_state_dict(weights)

    def follow_trainable_set(self) -> None:
        """autograd follows `requires_grad` by itself."""
