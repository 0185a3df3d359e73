"""Finds the anatomy of a torch model.

The outermost numbered list inside a pretrained body is a stack of blocks. A run on a few tokens
shows which of the other weights feed the blocks, and which follow them. A weight that such a run
does not use, and any in an encoder-decoder, goes by its name and by where it is declared.
"""

import weakref
from dataclasses import dataclass, field, replace
from typing import Iterator, Optional

from torch import nn

from allennlp_finetune.planning.anatomy import Anatomy, Kind, Part
from allennlp_finetune.planning.tracing import trace

_KIND_ORDER = ("embeddings", "layer", "final_norm", "pooler", "head", "module")


@dataclass(frozen=True)
class _Place:
    kind: Kind
    name: str
    below: int = 0
    above: int = 0
    #: For a weight of a block, that module's path.
    block: str = ""


@dataclass
class _Stack:
    #: Usually one list. XLM keeps a block's pieces in several lists side by side.
    paths: list[str] = field(default_factory=list)
    length: int = 0
    prefix: str = ""
    #: The number of its first block, where another stack runs before it.
    first: int = 0

    def blocks(self) -> list[str]:
        return [f"{path}.{index}" for index in range(self.length) for path in self.paths]


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _is_under(name: str, path: str) -> bool:
    return not path or name.startswith(path + ".")


def _has_base_class(module: nn.Module, name: str) -> bool:
    return any(base.__name__ == name for base in type(module).__mro__)


def _children(module: nn.Module, path: str) -> list[tuple[str, nn.Module]]:
    # `named_children` would hide the second use of a shared module.
    return [(_join(path, n), child) for n, child in module._modules.items() if child is not None]


def _walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    for child_path, child in _children(module, path):
        yield from _walk(child, child_path)


def find_transformers(model: nn.Module, path: str = "") -> dict[str, nn.Module]:
    """The outermost Hugging Face models inside `model`, by path."""
    if _has_base_class(model, "PreTrainedModel"):
        return {path: model}
    found: dict[str, nn.Module] = {}
    for child_path, child in _children(model, path):
        found.update(find_transformers(child, child_path))
    return found


def _find_bodies(model: nn.Module) -> list[list[tuple[str, nn.Module]]]:
    """Each pretrained body, as the modules that it consists of."""
    bodies = []
    for path, transformer in find_transformers(model).items():
        base = transformer.base_model
        bodies.append([next(item for item in _walk(transformer, path) if item[1] is base)])
    if bodies:
        return bodies
    # AllenNLP's own transformer toolkit builds one body from loose modules.
    pieces: list[tuple[str, nn.Module]] = []
    for path, module in _walk(model):
        is_inside = any(_is_under(path, outer) for outer, _ in pieces)
        if path and _has_base_class(module, "TransformerModule") and not is_inside:
            pieces.append((path, module))
    return [pieces] if any(_find_stacks(module, path) for path, module in pieces) else []


def _find_stacks(module: nn.Module, path: str) -> list[_Stack]:
    stacks: list[_Stack] = []
    side_by_side: dict[int, _Stack] = {}
    for child_path, child in _children(module, path):
        if not isinstance(child, nn.ModuleList):
            stacks += _find_stacks(child, child_path)
        elif next(child.parameters(), None) is not None:
            if len(child) not in side_by_side:
                side_by_side[len(child)] = _Stack(length=len(child))
                stacks.append(side_by_side[len(child)])
            side_by_side[len(child)].paths.append(child_path)
    return stacks


def _main_stacks(body: list[tuple[str, nn.Module]]) -> list[_Stack]:
    stacks = [stack for path, module in body for stack in _find_stacks(module, path)]
    sides = {}
    for side in ("encoder", "decoder"):
        inside = [s for s in stacks if side in s.paths[0][len(body[0][0]) :].split(".")]
        if inside:
            sides[side] = max(inside, key=lambda stack: stack.length)
    if len(sides) == 2 and sides["encoder"] is not sides["decoder"]:
        return [_Stack(stack.paths, stack.length, f"{side}.") for side, stack in sides.items()]
    # A vision tower comes first and only feeds the text stack, like the embeddings.
    text = [stack for stack in stacks if "vision" not in stack.paths[0]] or stacks
    return [max(text, key=lambda stack: stack.length)] if text else []


def _loose_kind(local_name: str, owner: nn.Module, parent: nn.Module, is_late: bool) -> Kind:
    """The side of a parameter that is in the body but in no block."""
    if "pooler" in local_name:
        return "pooler"
    if "vision" in local_name or "emb" in local_name or isinstance(owner, nn.Embedding):
        return "embeddings"  # also BART's norm and DeBERTa's and MPNet's tables, declared late
    if hasattr(parent, "rel_embeddings"):
        return "embeddings"  # DeBERTa's encoder.LayerNorm acts on that table
    if "lm_head" in local_name:
        return "head"
    if "final" in local_name or "project_out" in local_name:
        return "final_norm"  # OPT declares these before its blocks
    return "final_norm" if is_late else "embeddings"


#: The stacks, the blocks in the order that they ran, and the first of those that each weight feeds.
_Run = tuple[list[_Stack], list[str], dict[str, int]]
_runs: "weakref.WeakKeyDictionary[nn.Module, tuple[list[str], Optional[_Run]]]"
_runs = weakref.WeakKeyDictionary()


def _run(transformer: nn.Module, prefix: str, body: tuple[str, nn.Module]) -> Optional[_Run]:
    stacks, modules = _find_stacks(body[1], body[0]), dict(_walk(transformer, prefix))
    found = trace(transformer, prefix, [block for stack in stacks for block in stack.blocks()])
    if found is None or not found.outputs:
        return None
    ran = list(found.outputs)
    used = [stack for stack in stacks if set(stack.blocks()) & set(ran)]
    main = max(used, key=lambda s: sum(len(list(modules[p].parameters())) for p in s.paths))
    # HRM has two stacks of the same blocks.
    alike = [s for s in used if type(modules[s.blocks()[0]]) is type(modules[main.blocks()[0]])]
    alike.sort(key=lambda stack: min(ran.index(one) for one in stack.blocks() if one in ran))
    chosen = [replace(s, first=sum(o.length for o in alike[:i])) for i, s in enumerate(alike)]
    order = [block for block in ran if any(block in stack.blocks() for stack in chosen)]
    return chosen, order, found.first_fed(order)


def _cached_run(model: nn.Module, body: list[tuple[str, nn.Module]]) -> Optional[_Run]:
    for prefix, transformer in find_transformers(model).items():
        if transformer.base_model is body[0][1]:
            names = [name for name, _ in transformer.named_parameters(prefix)]
            if _runs.get(transformer, ([],))[0] != names:
                _runs[transformer] = names, _run(transformer, prefix, body[0])
            return _runs[transformer][1]
    return None


def _place_body(model: nn.Module, body: list[tuple[str, nn.Module]]) -> dict[str, _Place]:
    stacks = _main_stacks(body)
    run = _cached_run(model, body) if len(stacks) == 1 else None
    stacks, order, first_fed = run or (stacks, [], {})
    total = sum(stack.length for stack in stacks)

    def block(name: str) -> Optional[_Place]:
        offset = 0
        for stack in stacks:
            for path in stack.paths:
                if _is_under(name, path):
                    index = int(name[len(path) + 1 :].split(".")[0])
                else:
                    continue
                below, part = offset + index, f"{stack.prefix}layer.{stack.first + index}"
                return _Place("layer", part, below, total - 1 - below, f"{path}.{index}")
            offset += stack.length
        return None

    places = {}
    is_late = False
    for root_path, root in body:
        modules = dict(_walk(root, root_path))
        for path, module in modules.items():
            parent = modules.get(path.rpartition(".")[0], module)
            for name, _ in module.named_parameters(prefix=path, recurse=False):
                place = block(name)
                is_late = is_late or place is not None
                if place is None and first_fed.get(name) == 0:
                    place = _Place("embeddings", "embeddings")
                elif place is None and 0 < first_fed.get(name, 0) < len(order):
                    # It stands between two blocks, as DeBERTa's convolution does.
                    is_table = isinstance(module, nn.Embedding)
                    place = None if is_table else block(f"{order[first_fed[name] - 1]}.")
                if place is None:
                    local_name = name[
                        len(root_path.rpartition(".")[0] if body[1:] else root_path) :
                    ]
                    kind = _loose_kind(local_name, module, parent, is_late)
                    if kind == "embeddings" and first_fed.get(name) == len(order):
                        kind = "final_norm"
                    place = _Place(kind, kind)
                places[name] = place
    return places


def _is_decay_exempt(name: str, parameter: nn.Parameter, owner: nn.Module) -> bool:
    owner_names = (type(owner).__name__, name.rpartition(".")[0])
    is_norm = any(owner_name.lower().endswith("norm") for owner_name in owner_names)
    return parameter.dim() <= 1 or name.endswith("bias") or is_norm


def _size(weight: nn.Parameter) -> int:
    """A weight in 4 bits has two in each of its elements."""
    return getattr(weight, "quant_state", weight).shape.numel()


def fix_anatomy(model: nn.Module, anatomy: Anatomy) -> None:
    """For a model that is about to be sharded, and can then not be traced."""
    vars(model)["_anatomy"] = anatomy


def find_anatomy(model: nn.Module) -> Anatomy:
    if isinstance(vars(model).get("_anatomy"), Anatomy):
        return vars(model)["_anatomy"]
    bodies = _find_bodies(model)
    in_body = {name: place for body in bodies for name, place in _place_body(model, body).items()}
    # AllenNLP's bert_pooler trains a copy of the pretrained pooler, outside the transformer.
    pooler_copies = [
        path
        for path, module in _walk(model)
        if type(module).__name__ == "BertPooler" and module is not model
    ]

    def place_of(name: str) -> _Place:
        if not bodies:
            return _Place("module", name.split(".")[0])
        if name in in_body:
            return in_body[name]
        kind: Kind = "pooler" if any(_is_under(name, path) for path in pooler_copies) else "head"
        return _Place(kind, kind)

    names_of: dict[nn.Parameter, list[str]] = {}
    exempt = set()
    for path, module in _walk(model):
        for name, parameter in module.named_parameters(prefix=path, recurse=False):
            if parameter not in names_of and _is_decay_exempt(name, parameter, module):
                exempt.add(name)
            names_of.setdefault(parameter, []).append(name)

    # A tied parameter goes by its first name, as in torch, and belongs to the body if it is in it.
    places = {
        names[0]: place_of(next((name for name in names if name in in_body), names[0]))
        for names in names_of.values()
    }
    members: dict[tuple[Kind, str], list[str]] = {}
    for name in sorted(places, key=lambda n: (_KIND_ORDER.index(places[n].kind), places[n].below)):
        members.setdefault((places[name].kind, places[name].name), []).append(name)
    uses = [(place_of(n).name, places[names[0]].name) for names in names_of.values() for n in names]
    if bodies and any(user == "head" for user, _ in uses):
        members.setdefault(("head", "head"), [])  # a tied head is a part with no weight of its own
    blocks = {name: place for name, place in places.items() if place.kind == "layer"}
    return Anatomy(
        parts=tuple(Part(name, kind, tuple(names)) for (kind, name), names in members.items()),
        sizes={names[0]: _size(parameter) for parameter, names in names_of.items()},
        decay_exempt=frozenset(exempt),
        aliases={alias: names[0] for names in names_of.values() for alias in names[1:]},
        blocks_below={name: place.below for name, place in blocks.items()},
        blocks_above={name: place.above for name, place in blocks.items()},
        ties=tuple(dict.fromkeys(use for use in uses if use[0] != use[1])),
        block_paths={p.block: p.name for p in sorted(blocks.values(), key=lambda p: p.below)},
    )
