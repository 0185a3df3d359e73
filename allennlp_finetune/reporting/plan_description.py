"""Reads the plan off a built trainer: the very optimizer and callbacks that would run."""

from typing import Optional

import torch
from allennlp.common.util import JsonDict
from allennlp.data import DataLoader, TensorDict
from allennlp.training import GradientDescentTrainer

from allennlp_finetune.modeling.model import TransformerLanguageModel
from allennlp_finetune.modeling.objectives import TokenBatch
from allennlp_finetune.modeling.placement import is_empty
from allennlp_finetune.modeling.tasks.model import TaskModel
from allennlp_finetune.planning.anatomy import Anatomy
from allennlp_finetune.planning.structure import find_anatomy
from allennlp_finetune.reporting.memory import Machine, describe_memory
from allennlp_finetune.training.freezing.survey import CannotCache, survey
from allennlp_finetune.training.length import counted_run_length
from allennlp_finetune.training.optimizer import inner_optimizers
from allennlp_finetune.training.unfreeze import GradualUnfreeze

FORMAT = 1
_ROWS_SHOWN = 3
_BATCHES_SAMPLED = 20


def _parts(trainer: GradientDescentTrainer, anatomy: Anatomy) -> list[JsonDict]:
    optimizers = inner_optimizers(trainer.optimizer)
    group_of = {w: group for o in optimizers for group in o.param_groups for w in group["params"]}
    unfreeze = next((c for c in trainer._callbacks if isinstance(c, GradualUnfreeze)), None)
    parameters = dict(trainer.model.named_parameters())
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


def _marked_rows(model: TransformerLanguageModel, batch: TensorDict) -> list[list[JsonDict]]:
    """Each row as stretches of text that are targets, or are not."""
    rows = TokenBatch(**batch)
    is_target = model.training_objective.target_mask(rows, model.prepare(rows)[1])
    shown = []
    for ids, real, targets in list(zip(rows.input_ids, rows.attention_mask, is_target))[
        :_ROWS_SHOWN
    ]:
        ids, targets = ids[real].tolist(), targets[real].tolist()
        ends = [i for i in range(1, len(ids)) if targets[i] != targets[i - 1]] + [len(ids)]
        # Decoded from the row's start, so that each stretch keeps its spaces.
        texts = [
            model.tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False).rstrip("\ufffd")
            for end in [0, *ends]
        ]
        stretches = zip(texts, texts[1:], ends)
        shown.append([{"text": b[len(a) :], "target": targets[end - 1]} for a, b, end in stretches])
    return shown


def _labelled_rows(model: TaskModel, batch: TensorDict) -> list[list[JsonDict]]:
    """Each text as the model sees it and then its label, or each word and then its tag."""
    shown = []
    rows = zip(batch["examples"][:_ROWS_SHOWN], batch["input_ids"], batch["attention_mask"])
    for example, ids, real in rows:
        if "word_positions" in batch:
            pairs = list(zip(example.inputs, example.labels))
        else:
            pairs = [(model.tokenizer.decode(ids[real]), ", ".join(example.labels))]
        row: list[JsonDict] = []
        for text, label in pairs:
            row.append({"text": f"{' ' if row else ''}{text} ", "target": False})
            row.append({"text": label, "target": True})
        shown.append(row)
    return shown


def _instance_rows(loader: DataLoader) -> list[list[JsonDict]]:
    """For any other model, each field; those that AllenNLP calls labels or tags are the targets."""
    shown = []
    for _, instance in zip(range(_ROWS_SHOWN), loader.iter_instances()):
        row: list[JsonDict] = []
        for name, field in instance.fields.items():
            try:
                value = field.human_readable_repr()
            except NotImplementedError:
                value = type(field).__name__
            text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
            is_target = "Label" in type(field).__name__ or name.startswith("target")
            row.append({"text": f"{'  ' if row else ''}{name}: ", "target": False})
            row.append({"text": text, "target": is_target})
        shown.append(row)
    return shown


def _rows(trainer: GradientDescentTrainer, batch: TensorDict) -> list[list[JsonDict]]:
    if isinstance(trainer.model, TransformerLanguageModel):
        return _marked_rows(trainer.model, batch)
    if isinstance(trainer.model, TaskModel):
        return _labelled_rows(trainer.model, batch)
    return _instance_rows(trainer.data_loader)


def _cache(trainer: GradientDescentTrainer, worker_count: int) -> Optional[JsonDict]:
    """For one worker. None where the config asks for no cache."""
    cache = getattr(trainer, "_frozen_cache", None)
    if cache is None or not cache.is_wanted:
        return None
    if is_empty(trainer.model):
        return {"unknown_because": "that takes the weights, which are too large for this machine"}
    try:
        found = survey(trainer, cache.limit / worker_count)
    except CannotCache as reason:
        return {"unused_because": str(reason)}
    top, length = max(found.steps_at), counted_run_length(trainer)
    # In passes of one block over the training data, less those that fill the cache.
    saved = sum(b * steps for b, steps in found.steps_at.items()) / found.steps_per_pass - top
    whole = found.anatomy.depth * (length.steps or 1) / found.steps_per_pass
    return {
        "rows": len(found.rows),
        "has_all_rows": found.has_all_rows,
        "bytes": sum(map(found.size_at, found.kept_together(top, cache.limit / worker_count))),
        "stages": [{"blocks": b, "steps": steps} for b, steps in found.steps_at.items()],
        "forward_share_saved": saved / whole,
    }


def describe_plan(
    trainer: GradientDescentTrainer, worker_count: int, machine: Optional[Machine] = None
) -> JsonDict:
    """This uses the trainer up: it changes the model, and must not train afterwards."""
    model, machine = trainer.model, machine or Machine()
    parts = _parts(trainer, find_anatomy(model))
    batches = [batch for _, batch in zip(range(_BATCHES_SAMPLED), trainer.data_loader)]
    length = counted_run_length(trainer)
    trained = {name for part in parts for group in part["groups"] for name in group["parameters"]}
    return {
        "format": FORMAT,
        "parts": parts,
        "steps": {
            "epochs": length.epochs,
            "per_epoch": length.steps_per_epoch,
            "total": length.steps,
            "batches_per_step": trainer._num_gradient_accumulation_steps,
            "workers": worker_count,
        },
        "cache_frozen": _cache(trainer, worker_count),
        "rows": _rows(trainer, batches[0]),
        **describe_memory(trainer, trained, max(batches, key=_size), worker_count, machine),
    }
