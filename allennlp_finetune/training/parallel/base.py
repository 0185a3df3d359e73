"""All that the loop needs to know about how a model is spread over workers."""

from typing import ContextManager, Protocol

from torch import Tensor


class Parallel(Protocol):
    """Every worker calls each method, in the same order."""

    def no_sync(self) -> ContextManager[None]:
        """Around a forward and backward pass whose gradient stays on this worker for now."""

    def gradient_norm(self, gradients: list[Tensor]) -> float:
        """The norm of the whole model's gradient, given what this worker holds of it."""

    def state_dict(self) -> dict[str, Tensor]:
        """The whole model's weights, under the names that they have in one process."""

    def load_state_dict(self, weights: dict[str, Tensor]) -> None: ...

    def follow_trainable_set(self) -> None:
        """Called after weights were frozen or thawed."""
