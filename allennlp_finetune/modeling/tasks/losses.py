"""Each loss gives its sum, and the weight that the sum is divided by for a mean."""

from typing import Optional

import torch
from torch import Tensor
from torch.nn import functional

from allennlp_finetune.modeling.objectives import NO_TARGET


def one_label(
    logits: Tensor, targets: list[int], smoothing: float, weights: Optional[Tensor]
) -> tuple[Tensor, float]:
    """The target gets 1 - `smoothing`, and the other classes share the rest."""
    ids, classes = torch.tensor(targets, dtype=torch.long, device=logits.device), logits.size(-1)
    loss = functional.cross_entropy(
        logits.float(),
        ids,
        weights,
        ignore_index=NO_TARGET,
        reduction="sum",
        label_smoothing=smoothing * classes / (classes - 1),  # torch's share goes to all classes
    )
    if weights is None:
        return loss, len(targets) - targets.count(NO_TARGET)
    return loss, float(weights[ids[ids != NO_TARGET]].sum())


def several_labels(
    logits: Tensor, targets: list[list[int]], smoothing: float, weights: Optional[Tensor]
) -> tuple[Tensor, float]:
    """Each label is a choice of two classes, and its weight is that of "yes"."""
    wanted = torch.full(logits.shape, float(smoothing))
    for row, ids in enumerate(targets):
        wanted[row, [one for one in ids if one != NO_TARGET]] = 1 - smoothing
    loss = functional.binary_cross_entropy_with_logits(
        logits.float(), wanted.to(logits.device), pos_weight=weights, reduction="sum"
    )
    return loss / logits.size(-1), len(targets)


def numbers(logits: Tensor, targets: list[float]) -> tuple[Tensor, float]:
    wanted = torch.tensor(targets, dtype=torch.float32, device=logits.device)
    return functional.mse_loss(logits[:, 0].float(), wanted, reduction="sum"), len(targets)
