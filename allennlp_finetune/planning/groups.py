"""Turns the optimizer's options into groups of parameters: first name to depth, then to group."""

import difflib
import math
import re
from dataclasses import dataclass
from typing import Any, Mapping, Optional, Sequence

from allennlp_finetune.planning.anatomy import Anatomy, Kind, PlanError

_RATE_KEYS: dict[str, tuple[Kind, ...]] = {
    "embeddings_lr": ("embeddings",),
    "encoder_lr": ("layer", "final_norm"),
    "pooler_lr": ("pooler",),
}
_GROUP_EXAMPLE = '[[["bias$"], {weight_decay: 0.0}]]'


@dataclass(frozen=True)
class GroupOptions:
    embeddings_lr: Optional[float] = None
    encoder_lr: Optional[float] = None
    pooler_lr: Optional[float] = None
    layer_fix: int = 0
    layer_decay: float = 1.0
    no_decay: bool = False
    layer_fix_ratio: float = 0.0

    def fixed_blocks(self, depth: int) -> int:
        return self.layer_fix or math.floor(round(self.layer_fix_ratio * depth, 6))


@dataclass(frozen=True)
class Group:
    parameters: tuple[str, ...]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class GroupPlan:
    groups: tuple[Group, ...]
    frozen: tuple[str, ...]
    warnings: tuple[str, ...]


def _check_rate(key: str, rate: Any) -> None:
    if type(rate) not in (int, float) or not 0 <= rate < math.inf:
        raise PlanError(f"'{key}' is {rate!r}, but a rate must be above 0, or 0.0 to freeze.")


def _check_options(anatomy: Anatomy, trainable: Sequence[str], options: GroupOptions) -> list[str]:
    found = f"Its parts are {anatomy.describe(anatomy.sizes)}."
    warnings = []
    for key, kinds in _RATE_KEYS.items():
        rate, members = getattr(options, key), anatomy.of_kind(*kinds)
        if rate is None:
            continue
        _check_rate(key, rate)
        if not members:
            problem = f"'{key}' is {rate}, but this model has no {kinds[0]}. {found}"
        elif rate > 0 and set(members).isdisjoint(trainable):
            problem = f"'{key}' is {rate}, but the model or 'no_grad' has frozen all of that part."
        else:
            continue
        if key != "pooler_lr":
            raise PlanError(f"{problem} Remove the key, or use 'parameter_groups'.")
        warnings.append(f"{problem} The key is ignored.")
    if not 0 <= options.layer_fix <= anatomy.depth:
        raise PlanError(
            f"'layer_fix' is {options.layer_fix}, but this model has {anatomy.depth} blocks with "
            f"weights of their own. Use a number from 0 to {anatomy.depth}. {found}"
        )
    if not 0 <= options.layer_fix_ratio <= 1 or (options.layer_fix_ratio and not anatomy.depth):
        raise PlanError(
            f"'layer_fix_ratio' is {options.layer_fix_ratio}, but must be a share of the "
            f"{anatomy.depth} blocks, from 0 to 1. {found}"
        )
    if options.layer_fix and options.layer_fix_ratio:
        raise PlanError(
            f"'layer_fix' is {options.layer_fix} and 'layer_fix_ratio' is "
            f"{options.layer_fix_ratio}, and each says how many blocks stay frozen. Set one to 0."
        )
    if not 0 < options.layer_decay <= 1:
        raise PlanError(
            f"'layer_decay' is {options.layer_decay}, but must be above 0 and at most 1, "
            "such as 0.9."
        )
    if options.layer_decay != 1 and not anatomy.depth:
        raise PlanError(
            f"'layer_decay' is {options.layer_decay}, but this model has no transformer blocks. "
            f"{found} Remove the key, or use 'parameter_groups'."
        )
    return warnings


def _part_rates(anatomy: Anatomy, options: GroupOptions, base_rate: float) -> dict[str, float]:
    def given(rate: Optional[float], default: float) -> float:
        return default if rate is None else rate

    encoder = given(options.encoder_lr, base_rate)
    # The decay runs on into the embeddings, unless it would freeze them without being asked to.
    decays = options.layer_decay != 1 and encoder > 0
    below_blocks = encoder * options.layer_decay**anatomy.depth if decays else base_rate
    by_kind = {
        "embeddings": given(options.embeddings_lr, below_blocks),
        "final_norm": encoder,
        "pooler": given(options.pooler_lr, base_rate),
    }
    rates = {n: by_kind.get(p.kind, base_rate) for p in anatomy.parts for n in p.parameters}
    for name, above in anatomy.blocks_above.items():
        is_fixed = anatomy.blocks_below[name] < options.fixed_blocks(anatomy.depth)
        rates[name] = 0.0 if is_fixed else encoder * options.layer_decay**above
    return rates


def _regex_options(
    regex_groups: Any, names: Mapping[str, str], known: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """The options that `parameter_groups` gives each parameter. A later entry wins."""
    if not isinstance(regex_groups, (list, tuple)):
        raise PlanError(f"'parameter_groups' is {regex_groups!r}; write it as {_GROUP_EXAMPLE}.")
    chosen: dict[str, dict[str, Any]] = {}
    for entry in regex_groups:
        is_pair = isinstance(entry, (list, tuple)) and len(entry) == 2
        if not (is_pair and isinstance(entry[0], (list, tuple)) and isinstance(entry[1], Mapping)):
            raise PlanError(
                f"'parameter_groups' has the entry {entry!r}, but each must be a list of regexes "
                f"and their options, as in {_GROUP_EXAMPLE}."
            )
        patterns, options = entry
        for key in options:
            if key not in known:
                near = difflib.get_close_matches(key, known, n=1)
                raise PlanError(
                    f"'parameter_groups' sets '{key}', which the base optimizer does not have."
                    + (f" Did you mean '{near[0]}'?" if near else "")
                    + f" Its options are {', '.join(known)}."
                )
        if "lr" in options:
            _check_rate("parameter_groups: lr", options["lr"])
        for pattern in patterns:
            try:
                matches = [owner for name, owner in names.items() if re.search(pattern, name)]
            except (re.error, TypeError) as error:
                raise PlanError(
                    f"'parameter_groups' has {pattern!r}, which is no valid regex: {error}."
                ) from None
            if not matches:
                raise PlanError(
                    f"'parameter_groups' has the regex {pattern!r}, which matches no trainable "
                    f"parameter. Correct or remove it; names look like {list(names)[-3:]}."
                )
            for name in matches:
                chosen.setdefault(name, {}).update(options)
    return chosen


def plan_groups(
    anatomy: Anatomy,
    trainable: Sequence[str],
    options: GroupOptions,
    base_options: Mapping[str, Any],
    regex_groups: Any = (),
) -> GroupPlan:
    """Put each of `trainable` into exactly one group, or freeze it."""
    warnings = _check_options(anatomy, trainable, options)
    names = {name: name for name in trainable}
    names.update({alias: owner for alias, owner in anatomy.aliases.items() if owner in names})
    known = [*base_options, "requires_grad", "optimizer_name"]
    overrides = _regex_options(regex_groups, names, known)
    # Adafactor can run with no rate; NaN stands for that, as it is never taken for "frozen".
    base_rate = base_options.get("lr")
    rates = _part_rates(anatomy, options, math.nan if base_rate is None else base_rate)

    members: dict[str, tuple[dict[str, Any], list[str]]] = {}
    frozen = []
    for name in trainable:
        chosen: dict[str, Any] = {} if math.isnan(rates[name]) else {"lr": rates[name]}
        if options.no_decay and name in anatomy.decay_exempt and "weight_decay" in base_options:
            chosen["weight_decay"] = 0.0
        chosen.update(overrides.get(name, {}))
        if chosen.pop("requires_grad", True) is False or chosen.get("lr") == 0:
            frozen.append(name)
        else:
            members.setdefault(repr(sorted(chosen.items())), (chosen, []))[1].append(name)
    if not members:
        raise PlanError(
            f"The optimizer's options freeze every weight.{anatomy.explain_tied_head()} "
            "Give some part a rate above 0, or lower 'layer_fix'."
        )
    groups = tuple(Group(tuple(inside), chosen) for chosen, inside in members.values())
    return GroupPlan(groups, tuple(frozen), tuple(warnings))
