"""How far each part has moved from where it started, measured on a sample of its weights."""

import math
from typing import Callable, NamedTuple

import numpy as np
import torch
from torch import Tensor

from allennlp_finetune.modeling.quantization import dequantized, is_quantized
from allennlp_finetune.planning.anatomy import Anatomy
from allennlp_finetune.shards import gathered, is_sharded, is_split, rows_of_worker, shard_of
from allennlp_finetune.training.parallel import workers
from allennlp_finetune.transfer import Number, Readout

# A large matrix is an embedding table, of which few rows may move, so it gets the larger sample.
_FEWEST_SAMPLED, _MOST_SAMPLED, _SHARE_SAMPLED = 2**12, 2**14, 1 / 512


def _lora_change(module: torch.nn.Module) -> Number:
    """The squared norm of scale * B @ A, without making that product."""
    change: Number = 0.0
    for name, scale in module.scaling.items():
        if name in module.lora_A:
            factors = module.lora_A[name].weight, module.lora_B[name].weight
        else:
            factors = module.lora_embedding_A[name], module.lora_embedding_B[name]
        down, up = (gathered(factor).flatten(1).float() for factor in factors)
        change += ((up.T @ up) * (down @ down.T)).sum().clamp(min=0) * scale**2
    return change


def _take(weight: Tensor, index: Tensor) -> Tensor:
    return shard_of(weight.detach()).reshape(-1).index_select(0, index).float()


def _own_places(weight: Tensor, index: Tensor) -> Tensor:
    """Of places in the whole weight, those in this worker's rows, counted from their start."""
    if not is_split(weight):
        return index
    rows = rows_of_worker(weight, workers.rank(), workers.worker_count())
    start, stop = (row * weight.shape[1:].numel() for row in (rows.start, rows.stop))
    return index[(index >= start) & (index < stop)] - start


class _Sample(NamedTuple):
    weight: Tensor
    index: Tensor
    start: Tensor
    #: How many of the weight's numbers each sampled one stands for.
    coverage: float


class Drift:
    """|now - start| / |start| for each part. An adapter counts as the change that it makes."""

    @torch.no_grad()
    def __init__(self, model: torch.nn.Module, anatomy: Anatomy) -> None:
        parameters = dict(model.named_parameters())
        random = np.random.default_rng(0)
        self._is_sharded = is_sharded(model)
        self._samples: dict[str, list[_Sample]] = {}
        self._adapters: dict[str, dict[str, torch.nn.Module]] = {}
        self._squared_sizes: dict[str, Number] = {}
        for part in filter(lambda part: part.parameters, anatomy.parts):
            samples, adapters, squared_size = [], {}, 0.0
            for name in part.parameters:
                weight, owner = parameters[name], model.get_submodule(name.rpartition(".")[0])
                if ".lora_" in name:
                    path = name.partition(".lora_")[0]
                    adapters[path] = model.get_submodule(path)
                elif is_quantized(owner) and weight is owner.weight:  # it never moves
                    squared_size += dequantized(owner).float().square().sum()
                else:
                    size = weight.numel()
                    count = int(np.clip(size * _SHARE_SAMPLED, _FEWEST_SAMPLED, _MOST_SAMPLED))
                    places = random.integers(size, size=count) if size > _MOST_SAMPLED else None
                    index = torch.arange(size) if places is None else torch.tensor(np.sort(places))
                    coverage = size / max(1, len(index))
                    index = _own_places(weight, index).to(weight.device)
                    start = _take(weight, index)
                    samples.append(_Sample(weight, index, start, coverage))
                    squared_size += start.dot(start) * coverage
            self._samples[part.name], self._adapters[part.name] = samples, adapters
            self._squared_sizes[part.name] = squared_size

    @torch.no_grad()
    def start_measuring(self) -> Callable[[], dict[str, float]]:
        """Gives what reads the result, which a GPU need not have yet. All shards take part."""
        squares: list[Number] = []
        for part, samples in self._samples.items():
            moved = sum(map(_lora_change, self._adapters[part].values()))
            if self._is_sharded:
                moved /= workers.worker_count()  # each has the whole of that
            for weight, index, start, coverage in samples:
                moved += torch.dist(_take(weight, index), start) ** 2 * coverage
            squares += [moved, self._squared_sizes[part]]
        readout = workers.summed(squares) if self._is_sharded else Readout(squares)

        def read() -> dict[str, float]:
            values = readout.read()
            found = zip(self._samples, values[::2], values[1::2])
            return {part: math.sqrt(moved / (size or 1.0)) for part, moved, size in found}

        return read

    def measure(self) -> dict[str, float]:
        return self.start_measuring()()
