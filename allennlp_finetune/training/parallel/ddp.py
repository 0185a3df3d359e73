"""Training on torch's DistributedDataParallel, where every worker holds the whole model."""

from typing import ContextManager

from allennlp.nn.parallel import DdpWrappedModel
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from allennlp_finetune.training.loop.gradients import total_norm
from allennlp_finetune.training.parallel.base import Parallel


class DistributedData(Parallel):
    def __init__(self, wrapped: DdpWrappedModel) -> None:
        self._wrapped = wrapped

    def no_sync(self) -> ContextManager[None]:
        return self._wrapped.model.no_sync()

    def gradient_norm(self, gradients: list[Tensor]) -> float:
        return total_norm(gradients)

    def state_dict(self) -> dict[str, Tensor]:
        return self._wrapped.state_dict()

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:
        self._wrapped.load_state_dict(weights)

    def follow_trainable_set(self) -> None:
        """Make DDP average the weights that are trainable now.

        DDP fixes that set when it wraps the model. Freezing later crashes it, and thawing later
        lets the workers drift apart in silence. Restoring its own state builds a new reducer.
        """
        ddp = self._wrapped.model
        if isinstance(ddp, DistributedDataParallel):  # the stock trainer may have fairscale's
            # BERT's pooler, for one, gets no gradient under the stock embedder.
            ddp.find_unused_parameters = True
            ddp.__setstate__(ddp.__getstate__())
