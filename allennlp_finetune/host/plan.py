"""Reads the plan off a built trainer: the very optimizer and callbacks that would run."""

import functools
from typing import Optional

import torch
from allennlp.common.util import JsonDict

from allennlp_finetune.backbone.placement import is_empty
from allennlp_finetune.host.callbacks.unfreeze import GradualUnfreeze
from allennlp_finetune.host.trainer.view import TrainerView
from allennlp_finetune.planning.anatomy import Anatomy
from allennlp_finetune.planning.structure import find_anatomy
from allennlp_finetune.reporting.memory import Machine, describe_memory
from allennlp_finetune.tasks.task import CannotCache
from allennlp_finetune.training.freezing.plan import plan_cache, plan_validation
from allennlp_finetune.training.optimizers import inner_optimizers

FORMAT = 1
_BATCHES_SAMPLED = 20


def _parts(view: TrainerView, anatomy: Anatomy) -> list[JsonDict]:
    optimizers = inner_optimizers(view.optimizer)
    group_of = {w: group for o in optimizers for group in o.param_groups for w in group["params"]}
    unfreeze = next(iter(view.callbacks_of(GradualUnfreeze)), None)
    parameters = dict(view.model.named_parameters())
    parts = []
    for part in anatomy.parts:
        groups: dict[str, JsonDict] = {}
        frozen = []
        for name in part.parameters:
            weight = parameters[name]
            joins = {"epoch": 0} if unfreeze is None else unfreeze.start_of_parameter(name)
            if joins is None or weight not in group_of or not weight.requires_grad:
                frozen.append(name)
                continue
            held = group_of[weight]
            # A scheduler has already put its first value in "lr".
            rate = held.get("initial_lr", held.get("lr"))
            settings = {"lr": rate, "weight_decay": held.get("weight_decay", 0.0), "joins": joins}
            group = groups.setdefault(repr(settings), {**settings, "weights": 0, "parameters": []})
            group["weights"] += anatomy.sizes[name]
            group["parameters"].append(name)
        parts.append(
            {
                "name": part.name,
                "weights": anatomy.count(part.parameters),
                "trained_weights": sum(group["weights"] for group in groups.values()),
                "groups": list(groups.values()),
                "frozen_parameters": frozen,
                "tied_to": [owner for user, owner in anatomy.ties if user == part.name],
            }
        )
    return parts


def _size(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    return value.numel() if isinstance(value, torch.Tensor) else 0


def _cache(view: TrainerView, worker_count: int) -> Optional[JsonDict]:
    """For one worker. None where the config asks for no cache."""
    if view.loop is None or not (cache := view.loop.cache).is_wanted:
        return None
    unfreezing = next(iter(view.callbacks_of(GradualUnfreeze)), None)
    if is_empty(view.model):
        return {"unknown_because": "that takes the weights, which are too large for this machine"}
    stepper, limit = view.loop.stepper, cache.limit / worker_count
    try:
        found = plan_cache(stepper, view.loaders, unfreezing, limit)
    except CannotCache as reason:
        return {"unused_because": str(reason)}
    size = found.size_within(limit)
    if exact := plan_validation(found, stepper, view.loaders, limit - size):
        size += exact.size_within(limit - size)
    top, length = max(found.steps_at), view.length(counted=True)
    # In passes of one block over the training data, less those that fill the cache.
    saved = sum(b * steps for b, steps in found.steps_at.items()) / found.steps_per_pass - top
    whole = found.anatomy.depth * (length.steps or 1) / found.steps_per_pass
    return {
        "rows": len(found.rows),
        "has_all_rows": found.has_all_rows,
        "bytes": size,
        "stages": [{"blocks": b, "steps": steps} for b, steps in found.steps_at.items()],
        "forward_share_saved": saved / whole,
    }


def describe_plan(
    view: TrainerView, worker_count: int, machine: Optional[Machine] = None
) -> JsonDict:
    """This uses the trainer up: it changes the model, and must not train afterwards."""
    model, machine = view.model, machine or Machine()
    parts = _parts(view, find_anatomy(model))
    batches = [batch for _, batch in zip(range(_BATCHES_SAMPLED), view.loaders.training)]
    length = view.length(counted=True)
    trained = {name for part in parts for group in part["groups"] for name in group["parameters"]}
    forward = functools.partial(view.trainer.batch_outputs, for_training=True)
    return {
        "format": FORMAT,
        "parts": parts,
        "steps": {
            "epochs": length.epochs,
            "per_epoch": length.steps_per_epoch,
            "total": length.steps,
            "batches_per_step": view.loaders.batches_per_step,
            "workers": worker_count,
        },
        "cache_frozen": _cache(view, worker_count),
        "rows": view.task.shown_rows(batches[0], view.loaders.training),
        **describe_memory(
            view.task,
            forward,
            view.optimizer,
            view.moving_average is not None,
            trained,
            max(batches, key=_size),
            worker_count,
            machine,
        ),
    }
