"""The `fsdp` accelerator, which shards a model and gives each worker its rows."""

from collections import Counter
from typing import Optional, Union

import torch
import torch.distributed as dist
from allennlp.common.checks import ConfigurationError
from allennlp.models import Model
from allennlp.nn.parallel import DdpAccelerator
from torch import Tensor, nn

from allennlp_finetune.copies import empty_copy, fill, named_tensors
from allennlp_finetune.modeling.base import TransformerModel
from allennlp_finetune.modeling.placement import Placement
from allennlp_finetune.modeling.reloadable import Reloadable
from allennlp_finetune.planning.anatomy import Anatomy
from allennlp_finetune.planning.structure import find_anatomy, fix_anatomy
from allennlp_finetune.registration import CheckedKeys, register
from allennlp_finetune.shards import is_split, rows_of_worker, shard_of
from allennlp_finetune.training.parallel import routing, workers
from allennlp_finetune.training.parallel.fsdp import FullySharded


def _why_unshardable(model: Model) -> Optional[str]:
    """Each block is gathered from all workers, so all must run the same blocks equally often."""
    if key := routing.layer_drop_key(model):
        return f"it skips blocks at random. Set config_overrides: {{ {key}: 0.0 }}"
    if not getattr(model, "_ignores_padding", True):
        return "it needs a pass for each length in a batch. Remove 'ddp_accelerator'"
    for name, weight in model.named_parameters():
        if not weight.dim() or not weight.is_floating_point():
            return f"its weight {name} has no rows of floats. Remove 'ddp_accelerator'"
    return None


def _uses(model: nn.Module) -> Counter[nn.Parameter]:
    places = model.named_modules(remove_duplicate=False)
    return Counter(weight for _, module in places for weight in module.parameters(recurse=False))


def blocks_to_shard(model: nn.Module, anatomy: Anatomy) -> list[nn.Module]:
    """A block that shares a weight with the rest of the model is gathered with the rest."""
    uses = _uses(model)
    blocks = []
    for block in map(model.get_submodule, anatomy.block_paths):
        own = _uses(block)
        if all(uses[weight] == count for weight, count in own.items()):
            blocks.append(block)
    return blocks


def _check_one_dtype(model: nn.Module, blocks: list[nn.Module]) -> None:
    """FSDP exchanges the gradients of a block, and those of the rest, in one buffer."""
    block_of = {weight: block for block in blocks for weight in block.parameters()}
    first: dict[Optional[nn.Module], tuple[str, torch.dtype]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            other, dtype = first.setdefault(block_of.get(weight), (name, weight.dtype))
            if dtype != weight.dtype:
                raise ConfigurationError(
                    f"The 'ddp_accelerator' fsdp cannot train {name} in {weight.dtype} beside "
                    f"{other} in {dtype}. Remove the model's 'dtype', or train only adapters."
                )


@register(DdpAccelerator, "fsdp")
class FsdpAccelerator(CheckedKeys, DdpAccelerator):
    """Shards weights, gradients and optimizer state over all workers, with torch's FSDP2."""

    def __init__(
        self,
        local_rank: Optional[int] = None,
        world_size: Optional[int] = None,
        cuda_device: Union[torch.device, int] = -1,
    ) -> None:
        if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 8):
            raise ConfigurationError(
                f"The 'ddp_accelerator' fsdp needs torch 2.8, and this is {torch.__version__}. "
                "Use the current stack, or remove the key."
            )
        super().__init__(local_rank, world_size, cuda_device)

    @property
    def placement(self) -> Placement:
        """The first worker loads one of our models into host memory. The others build it empty."""
        return Placement(self.cuda_device, False, is_empty=workers.rank() > 0, is_shared=True)

    def wrap_model(self, model: Model) -> tuple[Model, FullySharded]:
        from torch.distributed import device_mesh, fsdp

        if reason := _why_unshardable(model):
            raise ConfigurationError(
                f"The 'ddp_accelerator' fsdp cannot shard this model: {reason}."
            )
        values = named_tensors(model)
        layouts = workers.gather([(name, t.shape, t.dtype) for name, t in values.items()])
        if strays := [one for layout in layouts for one in set(layout) ^ set(layouts[0])]:
            raise ConfigurationError(f"The workers have built different models, as in {strays[0]}.")
        # Both take the weights' values, which no worker has from here on.
        anatomy = self.placement.of_first_worker(lambda: find_anatomy(model))
        reloadable = self.placement.of_first_worker(
            lambda: getattr(model, "reloadable", Reloadable()).names_in(model)
        )
        fix_anatomy(model, anatomy)
        blocks = blocks_to_shard(model, anatomy)
        _check_one_dtype(model, blocks)
        empty = empty_copy(fill(model, lambda _, old: torch.empty_like(old, device="meta")))

        mesh = device_mesh.init_device_mesh(self.cuda_device.type, (self.world_size,))
        for module in [*blocks, model]:
            # Left gathered, the root would miss a thaw or a swap of weights after a validation.
            fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=True)
        # FSDP has given it a class of its own, and the checks ask whose model it is.
        type(model).__module__ = type(empty).__module__
        if routing.has_separate_experts(model):
            model.set_reduce_scatter_unused_params(True)
        for ours in (one for one in model.modules() if isinstance(one, TransformerModel)):
            ours.is_sharded = True
            fsdp.register_fsdp_forward_method(ours, "with_weights")
        model.to_empty(device=self.cuda_device)
        self._hand_out(values, model)
        return model, FullySharded(model, empty, reloadable, self.local_rank)

    @torch.no_grad()
    def _hand_out(self, values: dict[str, Tensor], model: Model) -> None:
        """From the first worker, one tensor at a time."""
        for name, own in named_tensors(model).items():
            value = values.pop(name).detach()
            if workers.rank():
                value = torch.empty(value.shape, dtype=value.dtype, device=self.cuda_device)
            whole = value.to(self.cuda_device).contiguous()
            dist.broadcast(whole, 0)
            rows = rows_of_worker(own, workers.rank(), self.world_size) if is_split(own) else ...
            shard_of(own).copy_(whole[rows])
