"""All that the loop needs to know about how a model is spread over workers."""

from pathlib import Path
from typing import Collection, ContextManager, Iterable, Mapping, Optional, Protocol

from allennlp.models import Model
from torch import Tensor

from allennlp_finetune.transfer import Number

NamedTensors = Iterable[tuple[str, Optional[Tensor]]]


class Parallel(Protocol):
    """Every worker calls each method, in the same order."""

    #: Whether a worker holds only a part of each weight, and so can run or save nothing alone.
    is_sharded: bool

    def no_sync(self) -> ContextManager[None]:
        """Around a forward and backward pass whose gradient stays on this worker for now."""

    def squared_norm_share(self, gradients: list[Tensor]) -> Number:
        """Summed over the workers, it is the squared norm of the whole model's gradient."""

    def first_non_finite(self, named: NamedTensors) -> Optional[str]:
        """The same name on every worker."""

    def state_dict(self) -> dict[str, Tensor]:
        """On a node's primary the whole model's weights, named as they are in one process."""

    def checkpoint_weights(self, fixed: Collection[str]) -> Mapping[str, object]:
        """Those of `fixed` are left out, if the pretrained model can give them again."""

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:
        """From either of those."""

    def load_weights(self, path: Path) -> None: ...

    def whole_model(self, weights_file: Optional[Path] = None) -> Optional[Model]:
        """On a node's primary, a model that runs alone, with the file's weights if one is given."""

    def follow_trainable_set(self) -> None:
        """Called after weights were frozen or thawed."""
