"""Turns an unfreezing schedule into the stage at which each parameter joins."""

from dataclasses import dataclass
from typing import Any, Mapping, Optional, Sequence

from allennlp_finetune.planning.anatomy import Anatomy, PlanError


@dataclass(frozen=True)
class StagePlan:
    #: The stage, from 0, at which each parameter starts to train.
    joins: Mapping[str, int]
    #: Parameters that the optimizer would train but the schedule leaves out.
    left_out: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def last_stage(self) -> int:
        return max(self.joins.values())

    def joining(self, stage: int) -> list[str]:
        return [name for name, joins_at in self.joins.items() if joins_at == stage]

    def trainable(self, stage: int) -> list[str]:
        return [name for name, joins_at in self.joins.items() if joins_at <= stage]


def _names(value: Any, key: str) -> list[str]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, (list, tuple)) or not all(isinstance(n, str) for n in names):
        raise PlanError(f"'{key}' has {value!r}, where a part's name or a list of names belongs.")
    return list(names)


def _named_stages(schedule: Any) -> list[tuple[str, int]]:
    if isinstance(schedule, Mapping) and schedule:
        for name, stage in schedule.items():
            if type(stage) is not int or stage < 0:
                raise PlanError(
                    f"'schedule' gives '{name}' the epoch {stage!r}, "
                    "but that must be a whole number from 0."
                )
        return list(schedule.items())
    if isinstance(schedule, (list, tuple)) and schedule:
        return [(n, i + 1) for i, entry in enumerate(schedule) for n in _names(entry, "schedule")]
    raise PlanError(
        f'\'schedule\' is {schedule!r}, but must be a list such as ["layer.5", "layer.0-4"], '
        'a dict such as {"layer.5": 1}, or left out for one part a stage.'
    )


def _default_joins(anatomy: Anatomy, waiting: set[str]) -> dict[str, int]:
    """One part a stage from the top; the final norm and the pooler go with the top block."""
    joins = {}
    stage = 1
    for part in reversed(anatomy.parts):
        members = [name for name in part.parameters if name in waiting]
        joins.update(dict.fromkeys(members, stage))
        if members and part.kind not in ("final_norm", "pooler"):
            stage += 1
    return joins


def plan_stages(
    anatomy: Anatomy, trainable: Sequence[str], schedule: Any, head: Optional[Any] = None
) -> StagePlan:
    """Schedule `trainable`, the parameters that the optimizer holds. No others are ever thawed."""
    available = set(trainable)
    first = anatomy.of_kind("head")
    if head is not None:
        first += [p for name in _names(head, "head") for p in anatomy.select(name, "head")]
    elif not anatomy.has_transformer:
        first = list(anatomy.parts[-1].parameters)
    joins = {name: 0 for name in first if name in available}

    warnings = []
    if schedule is None:
        joins.update(_default_joins(anatomy, available.difference(joins)))
    else:
        named_by: dict[str, str] = {}
        for name, stage in _named_stages(schedule):
            members = [p for p in anatomy.select(name, "schedule") if p in available]
            if not members:
                warnings.append(
                    f"'schedule' names '{name}', but the optimizer or the model has frozen it "
                    "for good, so it stays frozen."
                )
            for member in members:
                if member in named_by and joins[member] != stage:
                    raise PlanError(
                        f"'schedule' has both '{named_by[member]}' and '{name}' open {member}, at "
                        "different times. Name each part once."
                    )
                named_by[member], joins[member] = name, stage

    start = min(joins.values(), default=None)
    if start is None or (start > 0 and isinstance(schedule, Mapping)):
        raise PlanError(
            f"'schedule' is {schedule!r}, which leaves nothing to train at the start."
            f"{anatomy.explain_tied_head()} Let a part that is not frozen join at epoch 0."
        )
    return StagePlan(
        joins={name: stage - start for name, stage in joins.items()},
        left_out=tuple(name for name in trainable if name not in joins),
        warnings=tuple(warnings),
    )
