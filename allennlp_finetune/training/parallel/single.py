"""Training in one process."""

from contextlib import nullcontext
from pathlib import Path
from typing import Collection, ContextManager, Mapping, Optional

from allennlp.models import Model
from allennlp.nn.util import read_state_dict
from torch import Tensor

from allennlp_finetune.training.loop import gradients
from allennlp_finetune.training.parallel.base import NamedTensors, Parallel
from allennlp_finetune.transfer import Number


class SingleProcess(Parallel):
    is_sharded = False

    def __init__(self, model: Model) -> None:
        self._model = model

    def no_sync(self) -> ContextManager[None]:
        return nullcontext()

    def squared_norm_share(self, values: list[Tensor]) -> Number:
        return gradients.squared_norm(values)

    def first_non_finite(self, named: NamedTensors) -> Optional[str]:
        return gradients.first_non_finite(named)

    def state_dict(self) -> dict[str, Tensor]:
        return self._model.state_dict()

    def checkpoint_weights(self, fixed: Collection[str]) -> Mapping[str, object]:
        weights = self.state_dict()
        return self._model.reloadable.omit(weights, fixed) if fixed else weights

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:
        self._model.load_state_dict(weights)

    def load_weights(self, path: Path) -> None:
        self.load_state_dict(read_state_dict(path))

    def whole_model(self, weights_file: Optional[Path] = None) -> Optional[Model]:
        if weights_file is not None:
            self._model.load_state_dict(read_state_dict(weights_file))
        return self._model

    def follow_trainable_set(self) -> None:
        """autograd follows `requires_grad` by itself."""
