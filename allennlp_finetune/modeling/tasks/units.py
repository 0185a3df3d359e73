"""A regression learns standardised targets, and answers in the data's own units.

A new head starts near 0 and moves by about the rate in a step, so it would never reach a price.
"""

import statistics
from contextlib import contextmanager
from typing import Iterator, Sequence

import torch
from torch import Tensor, nn


class Units(nn.Module):
    def __init__(self, has_trained_head: bool) -> None:
        super().__init__()
        self._has_trained_head = has_trained_head
        #: The targets' mean and spread. While both are 0, the head itself is in the data's units.
        self.register_buffer("moments", torch.zeros(2, dtype=torch.float64))

    def expect(self, state: dict[str, Tensor], prefix: str) -> None:
        """Before weights are loaded. Those without moments are in the data's units."""
        state.setdefault(f"{prefix}moments", torch.zeros(2, dtype=torch.float64))
        self._has_trained_head = True

    def _mean_and_spread(self) -> tuple[float, float]:
        mean, spread = self.moments.tolist()
        return mean, spread or 1.0

    def fit(self, targets: Sequence[float], output_layer: nn.Linear) -> None:
        """Once. A head that was trained before goes on giving what it gave."""
        if self.moments.any() or not targets:
            return
        # A decoder's head has no bias, into which an export could put the mean.
        mean = 0.0 if output_layer.bias is None else statistics.fmean(targets)
        spread = statistics.fmean((target - mean) ** 2 for target in targets) ** 0.5 or 1.0
        self.moments.copy_(torch.tensor([mean, spread], dtype=torch.float64))
        if self._has_trained_head:
            with torch.no_grad():
                output_layer.weight.div_(spread)
                if output_layer.bias is not None:
                    output_layer.bias.sub_(mean).div_(spread)

    def standardized(self, targets: Sequence[float]) -> list[float]:
        mean, spread = self._mean_and_spread()
        return [(target - mean) / spread for target in targets]

    def of_data(self, outputs: Tensor) -> Tensor:
        mean, spread = self._mean_and_spread()
        return outputs.float() * spread + mean

    @contextmanager
    def folded_into(self, output_layer: nn.Linear) -> Iterator[None]:
        """In the block, the transformer alone answers in the data's units, as its export must."""
        mean, spread = self._mean_and_spread()
        kept = {weight: weight.detach().clone() for weight in output_layer.parameters()}
        try:
            output_layer.weight.data.mul_(spread)
            if output_layer.bias is not None:
                output_layer.bias.data.mul_(spread).add_(mean)
            yield
        finally:
            for weight, values in kept.items():
                weight.data.copy_(values)
