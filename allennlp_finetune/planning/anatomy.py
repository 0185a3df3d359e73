"""The parts of a model, and the names that select them."""

import difflib
import re
from dataclasses import dataclass, field
from typing import Iterable, Literal, Mapping

Kind = Literal["embeddings", "layer", "final_norm", "pooler", "head", "module"]


class PlanError(ValueError):
    """A config asks for something that this model cannot do."""


@dataclass(frozen=True)
class Part:
    name: str
    kind: Kind
    parameters: tuple[str, ...]


@dataclass(frozen=True)
class Anatomy:
    """Every parameter of a model in exactly one part. Parts are listed from input to output."""

    parts: tuple[Part, ...]
    sizes: Mapping[str, int]
    #: Biases and the weights of norms.
    decay_exempt: frozenset[str] = frozenset()
    #: Further names of tied parameters, each mapped to the name used everywhere else.
    aliases: Mapping[str, str] = field(default_factory=dict)
    #: How many blocks lie below, and how many above, each parameter of a block.
    blocks_below: Mapping[str, int] = field(default_factory=dict)
    blocks_above: Mapping[str, int] = field(default_factory=dict)
    #: Ties between parts, as (the part that uses a weight, the part that owns it).
    ties: tuple[tuple[str, str], ...] = ()
    #: The path of each module that is a block, from the lowest, and the name of its part.
    block_paths: Mapping[str, str] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        return max(self.blocks_below.values(), default=-1) + 1

    @property
    def has_transformer(self) -> bool:
        return all(part.kind != "module" for part in self.parts)

    def of_kind(self, *kinds: Kind) -> list[str]:
        return [name for part in self.parts if part.kind in kinds for name in part.parameters]

    def count(self, parameters: Iterable[str]) -> int:
        return sum(self.sizes[name] for name in parameters)

    def select(self, name: str, key: str) -> list[str]:
        """The parameters of a part, a range such as `layer.4-7`, a module path, or `body`."""
        by_name = {part.name: part for part in self.parts}
        if name in by_name:
            return list(by_name[name].parameters)
        span = re.fullmatch(r"(.*layer\.)(\d+)-(\d+)", name)
        if span:
            first, last = sorted((int(span[2]), int(span[3])))
            return [p for i in range(first, last + 1) for p in self.select(f"{span[1]}{i}", key)]
        paths = {**{p: p for p in self.sizes}, **self.aliases}
        found = [owner for path, owner in paths.items() if f"{path}.".startswith(f"{name}.")]
        if found:
            return list(dict.fromkeys(found))
        if name == "body" and self.has_transformer:
            return self.of_kind("embeddings", "layer", "final_norm", "pooler")
        near = difflib.get_close_matches(name, by_name, n=1)
        raise PlanError(
            f"'{key}' names '{name}', which this model does not have."
            + (f" Did you mean '{near[0]}'?" if near else "")
            + f" Its parts are {self.describe(self.sizes)}; a dotted module path works too."
        )

    def describe(self, parameters: Iterable[str]) -> str:
        """The parts that hold these parameters, with runs of blocks as ranges."""
        wanted = set(parameters)
        names: list[str] = []
        for part in self.parts:
            inside = wanted.intersection(part.parameters)
            if not inside:
                continue
            name = part.name if len(inside) == len(part.parameters) else f"some of {part.name}"
            block = re.fullmatch(r"(.*layer\.)(\d+)", name)
            run = re.fullmatch(r"(.*layer\.)(\d+)(?:-(\d+))?", names[-1]) if names else None
            if block and run and block[1] == run[1] and int(run[3] or run[2]) + 1 == int(block[2]):
                names[-1] = f"{run[1]}{run[2]}-{block[2]}"
            else:
                names.append(name)
        return ", ".join(names) or "nothing"

    def explain_tied_head(self) -> str:
        """Why a head can have nothing to train, where that is so."""
        if self.of_kind("head") or ("head", "embeddings") not in self.ties:
            return ""
        return (
            " The head has no weight of its own: its output weight is tied to the embeddings, "
            "and is frozen with them."
        )
