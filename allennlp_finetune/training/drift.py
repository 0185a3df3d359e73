"""How far each part has moved from where it started, measured on a sample of its weights."""

import math

import numpy as np
import torch
from torch import Tensor

from allennlp_finetune.planning.anatomy import Anatomy

# A large matrix is an embedding table, of which few rows may move, so it gets the larger sample.
_FEWEST_SAMPLED, _MOST_SAMPLED, _SHARE_SAMPLED = 2**12, 2**14, 1 / 512


def _lora_change(module: torch.nn.Module) -> float:
    """The squared norm of scale * B @ A, without making that product."""
    change = 0.0
    for name, scale in module.scaling.items():
        if name in module.lora_A:
            down = module.lora_A[name].weight.flatten(1).float()
            up = module.lora_B[name].weight.flatten(1).float()
        else:
            down, up = module.lora_embedding_A[name].float(), module.lora_embedding_B[name].float()
        change += float(((up.T @ up) * (down @ down.T)).sum()) * scale**2
    return max(0.0, change)


class Drift:
    """|now - start| / |start| for each part. An adapter counts as the change that it makes."""

    def __init__(self, model: torch.nn.Module, anatomy: Anatomy) -> None:
        parameters = dict(model.named_parameters())
        random = np.random.default_rng(0)
        self._samples: dict[str, list[tuple[Tensor, Tensor, Tensor]]] = {}
        self._adapters: dict[str, set[torch.nn.Module]] = {}
        for part in filter(lambda part: part.parameters, anatomy.parts):
            self._samples[part.name], self._adapters[part.name] = [], set()
            for name in part.parameters:
                weight = parameters[name]
                if ".lora_" in name:
                    self._adapters[part.name].add(model.get_submodule(name.partition(".lora_")[0]))
                    continue
                size = weight.numel()
                count = int(np.clip(size * _SHARE_SAMPLED, _FEWEST_SAMPLED, _MOST_SAMPLED))
                places = random.integers(size, size=count) if size > _MOST_SAMPLED else None
                index = torch.arange(size) if places is None else torch.from_numpy(np.sort(places))
                index = index.to(weight.device)
                self._samples[part.name].append((weight, index, self._take(weight, index)))

    @staticmethod
    def _take(weight: Tensor, index: Tensor) -> Tensor:
        return weight.detach().reshape(-1).index_select(0, index).float()

    @torch.no_grad()
    def measure(self) -> dict[str, float]:
        distances = {}
        for part, samples in self._samples.items():
            moved, size = sum(map(_lora_change, self._adapters[part])), 0.0
            for weight, index, start in samples:
                coverage = weight.numel() / max(1, len(index))
                moved += float(torch.dist(self._take(weight, index), start)) ** 2 * coverage
                size += float(start.dot(start)) * coverage
            distances[part] = math.sqrt(moved / (size or 1.0))
        return distances
