"""Training on torch's FSDP2, where a worker holds some rows of each weight.

A block's weights are gathered while it runs. The others, such as the embeddings and the head, are
gathered for the whole pass, since the fused loss reads them outside any block.
"""

from contextlib import nullcontext
from pathlib import Path
from typing import Collection, ContextManager, Mapping, Optional

import torch
from allennlp.models import Model
from allennlp.nn.parallel import DdpWrappedModel
from torch import Tensor

from allennlp_finetune.copies import empty_copy, fill, named_tensors
from allennlp_finetune.modeling.reloadable import base_has_changed, checksum
from allennlp_finetune.shards import gathered, shard_of, split_like
from allennlp_finetune.training.loop import gradients
from allennlp_finetune.training.parallel import workers
from allennlp_finetune.training.parallel.base import NamedTensors, Parallel
from allennlp_finetune.transfer import Number

#: In a checkpoint's weights: for each worker, the checksums of its rows of those left out.
LEFT_OUT = "left_out_of_shards"


def _read(path: Path) -> dict[str, Tensor]:
    """Mapped, so that only the parts which are used take memory."""
    return torch.load(path, map_location="cpu", mmap=True)


class FullySharded(DdpWrappedModel, Parallel):
    is_sharded = True

    def __init__(
        self, model: Model, empty: Model, reloadable: Collection[str], local_rank: int
    ) -> None:
        """`empty` is the model before it was sharded. `reloadable` names its pretrained weights."""
        super().__init__(model, local_rank, workers.worker_count())
        self._empty, weights = empty, model.state_dict()
        self._as_loaded = {name: checksum(shard_of(weights[name])) for name in reloadable}

    def no_sync(self) -> ContextManager[None]:
        """Gradients are shared out after every pass, since keeping them would take whole ones."""
        return nullcontext()

    def squared_norm_share(self, values: list[Tensor]) -> Number:
        return gradients.squared_norm(values)

    def first_non_finite(self, named: NamedTensors) -> Optional[str]:
        return next(filter(None, workers.gather(gradients.first_non_finite(named))), None)

    def _gathered(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """In the primary's host memory. A device holds one whole tensor at a time."""
        wholes: dict[Tensor, Tensor] = {}
        for tensor in dict.fromkeys(tensors.values()):
            whole = gathered(tensor).detach()
            if self.is_primary:
                wholes[tensor] = whole.cpu()
        return {name: wholes[tensor] for name, tensor in tensors.items() if self.is_primary}

    def state_dict(self) -> dict[str, Tensor]:
        return self._gathered(self.model.state_dict(keep_vars=True))

    def checkpoint_weights(self, fixed: Collection[str]) -> Mapping[str, object]:
        weights = self.model.state_dict(keep_vars=True)
        sums = {name: checksum(shard_of(weights[name])) for name in self._as_loaded.keys() & fixed}
        found = workers.gather({n: one for n, one in sums.items() if one == self._as_loaded[n]})
        names = sorted(set.intersection(*map(set, found)))
        kept = {name: weight for name, weight in weights.items() if name not in names}
        return {**kept, LEFT_OUT: [{name: own[name] for name in names} for own in found]}

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:  # type: ignore[override]
        own, weights = self.model.state_dict(), dict(weights)
        left_out = weights.pop(LEFT_OUT)[workers.rank()] if LEFT_OUT in weights else {}
        for name, expected in left_out.items():
            if checksum(shard_of(own[name])) != expected:
                raise base_has_changed(name, repr(self.model.provenance.base))
            weights[name] = own[name]
        self.model.load_state_dict({n: split_like(w, own.get(n)) for n, w in weights.items()})

    def load_weights(self, path: Path) -> None:
        self.load_state_dict(_read(path))

    def whole_model(self, weights_file: Optional[Path] = None) -> Optional[Model]:
        """On the host. With a file, no other worker has to take part."""
        own = named_tensors(self.model)
        values = self._gathered(own) if weights_file is None else _read(weights_file)
        if not self.is_primary:
            return None
        whole = empty_copy(self._empty)
        return fill(whole, lambda name, _: values[name] if name in values else own[name].cpu())

    def follow_trainable_set(self) -> None:
        """FSDP reads `requires_grad` whenever it gathers a weight, and none stays gathered."""
