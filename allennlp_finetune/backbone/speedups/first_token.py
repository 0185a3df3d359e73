"""The last attention of a classifier that reads only its first token.

With one query q, no position needs a key or a value of its own. The projections K and V can act on
the query and on the mixed states, once for each head:

    q . (K x) = (q K) . x            sum of p (V x) = V (sum of p x)
"""

import functools
from contextlib import ExitStack, contextmanager
from typing import Callable, Collection, Iterator, NamedTuple, Optional

import torch
from torch import Tensor, nn

from allennlp_finetune.backbone.speedups import attention
from allennlp_finetune.backbone.speedups.dropout import draw_mask
from allennlp_finetune.base.attributes import own_attribute


class Projections(NamedTuple):
    """Paths in the transformer."""

    attention: str
    key: str
    value: str


def find_projections(
    transformer: nn.Module, read_at_first: Collection[str], run: Callable[[], object]
) -> Optional[Projections]:
    """Those that reach such an attention as they are, with no rotation or norm between."""
    outputs: dict[str, Tensor] = {}
    found: list[Projections] = []

    def note(name: str, layer: nn.Linear, args: object, output: Tensor) -> None:
        outputs[name] = output.detach().clone()

    def watch(path: str, call: attention.Call) -> None:
        is_square = call.key.shape == call.value.shape == call.query.shape
        query, key, value = (
            [name for name, output in outputs.items() if torch.equal(output, _joined(states))]
            for states in (call.query, call.key, call.value)
        )
        is_plain = len(query) == len(key) == len(value) == 1 and key != value
        if is_square and is_plain and query[0] in read_at_first and not call.is_causal:
            found.append(Projections(path, key[0], value[0]))

    with ExitStack() as stack, torch.no_grad():
        for path in {name.rpartition(".")[0] for name in read_at_first}:
            module = transformer.get_submodule(path)
            attention.route_sdpa(module)
            stack.enter_context(
                own_attribute(module, attention.HOOK, functools.partial(watch, path))
            )
            for name, layer in module.named_children():
                if type(layer) is nn.Linear and layer.in_features == layer.out_features:
                    hook = functools.partial(note, f"{path}.{name}")
                    stack.enter_context(layer.register_forward_hook(hook))
        run()
    return found[0] if len(found) == 1 else None


def _joined(states: Tensor) -> Tensor:
    """From (batch, heads, length, width) back to what a linear layer gave."""
    return states.transpose(1, 2).flatten(2)


def _dropped(weights: Tensor, call: attention.Call) -> Tensor:
    """With the mask that the first query would have had among all the others."""
    blocks = call.blocks()
    if not blocks or blocks[0].key_count != weights.size(2):
        return nn.functional.dropout(weights, call.probability)
    shapes = ((weights.shape[:2].numel(), one.query_count, one.key_count) for one in blocks)
    (keep, rescale), *_ = (draw_mask(torch.Size(shape), call.probability) for shape in shapes)
    return weights * keep[:, 0].view_as(weights) * rescale


def _attend(key: nn.Linear, value: nn.Linear, call: attention.Call) -> Tensor:
    """The call's keys and values are still the inputs of their layers."""
    _, heads, length, width = call.query.shape
    query = call.query[:, :, 0] * call.scale
    reach = torch.einsum("bhw,hwi->bhi", query, key.weight.view(heads, width, -1))
    scores = reach @ _joined(call.key).mT
    if key.bias is not None:  # it cancels, but DDP waits for a gradient of every weight
        scores = scores + (query * key.bias.view(heads, width)).sum(2, keepdim=True)
    if call.mask is not None:
        mask = call.mask[:, :, 0]
        scores = scores + (mask if mask.is_floating_point() else mask.to(scores).log())
    weights = scores.softmax(-1)
    weights = _dropped(weights, call) if call.probability else weights
    states = weights @ _joined(call.value)
    mixed = torch.einsum("bhi,hwi->bhw", states, value.weight.view(heads, width, -1))
    if value.bias is not None:
        mixed = mixed + weights.sum(2, keepdim=True) * value.bias.view(heads, width)
    return nn.functional.pad(mixed[:, None], (0, 0, 0, 0, 0, length - 1))


@contextmanager
def from_first_token(transformer: nn.Module, paths: Optional[Projections]) -> Iterator[None]:
    """Around a forward pass. The attention gives zeros at every other position."""
    with ExitStack() as stack:
        if paths is not None and attention.is_plain_sdpa(transformer):
            module, *layers = map(transformer.get_submodule, paths)
            # Whoever has wrapped or hooked a layer since expects it to run.
            if all(
                type(one) is nn.Linear
                and not ("forward" in vars(one) or one._forward_hooks or one._backward_hooks)
                for one in layers
            ):
                hook = functools.partial(_attend, *layers)
                stack.enter_context(own_attribute(module, attention.HOOK, hook))
                for layer in layers:
                    stack.enter_context(own_attribute(layer, "forward", lambda states: states))
        yield
