"""Training on torch's DistributedDataParallel, where every worker holds the whole model."""

from pathlib import Path
from typing import ContextManager, Optional

from allennlp.models import Model
from allennlp.nn.parallel import DdpWrappedModel
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from allennlp_finetune.training.parallel import workers
from allennlp_finetune.training.parallel.routing import may_leave_weights_unused
from allennlp_finetune.training.parallel.single import SingleProcess
from allennlp_finetune.transfer import Number


class DistributedData(SingleProcess):
    def __init__(self, model: Model, wrapped: DdpWrappedModel, is_primary: bool) -> None:
        super().__init__(model)
        self._wrapped, self._is_primary = wrapped, is_primary

    def no_sync(self) -> ContextManager[None]:
        return self._wrapped.model.no_sync()

    def squared_norm_share(self, values: list[Tensor]) -> Number:
        return 0.0 if workers.rank() else super().squared_norm_share(values)

    def state_dict(self) -> dict[str, Tensor]:
        return self._wrapped.state_dict()

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:
        self._wrapped.load_state_dict(weights)

    def whole_model(self, weights_file: Optional[Path] = None) -> Optional[Model]:
        return super().whole_model(weights_file) if self._is_primary else None

    def follow_trainable_set(self) -> None:
        """Make DDP average the weights that are trainable now.

        DDP fixes that set when it wraps the model. Freezing later crashes it, and thawing later
        lets the workers drift apart in silence. Restoring its own state builds a new reducer.
        """
        ddp = self._wrapped.model
        if isinstance(ddp, DistributedDataParallel):  # the stock trainer may have fairscale's
            # Looking for them costs a walk over the graph and an all-reduce in each step.
            ddp.find_unused_parameters |= may_leave_weights_unused(self._model)
            ddp.__setstate__(ddp.__getstate__())
