"""Mean pooling that a stock checkpoint can hold, so that an export needs no code of ours.

One more block attends to all tokens alike, and scales their mean up until the residual no longer
counts. The head then reads the normalised mean at the first token.
"""

import copy
import weakref
from contextlib import contextmanager
from typing import Callable, Iterator, Optional

import torch
from allennlp.common.checks import ConfigurationError
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from allennlp_compat.building import todays_defaults
from allennlp_finetune.base.attributes import own_attribute
from allennlp_finetune.base.traversal import modules_in, weights_in

#: Their blocks normalise after the residual, and their heads have one tanh layer.
FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert")
_MARK = "last_block_is_mean_pooling"
# The second keeps the head's tanh close to a straight line.
_GAIN, _HEAD_SCALE = 100.0, 0.1
_inspected: "weakref.WeakKeyDictionary[nn.Module, tuple[object, bool]]" = (
    weakref.WeakKeyDictionary()
)


def has_block(config: PretrainedConfig) -> bool:
    return getattr(config, _MARK, False)


def drop_block(config: PretrainedConfig) -> None:
    """Before a checkpoint is loaded for another head, which needs each token's own state."""
    if has_block(config):
        delattr(config, _MARK)
        config.num_hidden_layers -= 1


def check_fits(config: PretrainedConfig, name: str, is_trained: bool, is_quantized: bool) -> None:
    problem = None
    if config.model_type not in FAMILIES:
        problem = f"is a {config.model_type} model, and not one of {', '.join(FAMILIES)}"
    elif is_trained:
        problem = "has a trained head, which reads the first token"
    elif is_quantized:
        problem = "is quantised"
    if problem:
        raise ConfigurationError(f"'pooling' is 'mean', but {name!r} {problem}. Remove the key.")


def fixed_parts(transformer: PreTrainedModel) -> tuple[nn.Module, nn.Module]:
    """The block, and the head's tanh layer."""
    body = transformer.base_model
    return body.encoder.layer[-1], (body.pooler or transformer.classifier).dense


@torch.no_grad()
def add_block(transformer: PreTrainedModel) -> list[str]:
    """Returns the names of the weights that are no longer the checkpoint's."""
    config, blocks = transformer.config, transformer.base_model.encoder.layer
    with todays_defaults():
        blocks.append(copy.deepcopy(blocks[-1], {id(config): config}))
    config.num_hidden_layers += 1
    setattr(config, _MARK, True)
    block, dense = fixed_parts(transformer)
    changed = {*block.parameters(), *dense.parameters()}
    for weight in changed:
        weight.zero_()
    for norm in (block.attention.output.LayerNorm, block.output.LayerNorm):
        norm.weight.fill_(1)
    block.attention.self.value.weight.diagonal().fill_(1)
    block.attention.output.dense.weight.diagonal().fill_(_GAIN)
    dense.weight.diagonal().fill_(_HEAD_SCALE)
    return [name for name, weight in transformer.named_parameters() if weight in changed]


def _pooled(block: nn.Module, states: Tensor, mask: Tensor) -> Tensor:
    """What the block gives at the first token: (batch, 1, width)."""
    shares = (mask / mask.sum(1, keepdim=True)).to(states)
    first = states[:, :1] + _GAIN * shares[:, None] @ states
    return block.output.LayerNorm(block.attention.output.LayerNorm(first))


def _is_as_added(block: nn.Module) -> bool:
    """Other code may have trained an export further, and this block with it."""
    state = [(one.data_ptr(), one._version, one.requires_grad) for one in weights_in(block)]
    if _inspected.get(block, [None])[0] != state:
        own = block.attention.self
        gains = {
            own.query: 0,
            own.value: 1,
            block.attention.output.dense: _GAIN,
            block.output.dense: 0,
        }
        is_same = not any(trains for *_, trains in state) and all(
            type(layer) is nn.Linear
            and torch.equal(layer.weight, gain * torch.eye(*layer.weight.shape).to(layer.weight))
            and not layer.bias.any()
            for layer, gain in gains.items()
        )
        _inspected[block] = state, is_same
    return _inspected[block][1]


@contextmanager
def without_attention(transformer: PreTrainedModel, mask: Tensor) -> Iterator[None]:
    """Around a forward pass on a CPU. The block takes the mean itself, unless it has dropout."""
    block = fixed_parts(transformer)[0] if has_block(transformer.config) and mask.is_cpu else None
    if block is None or "forward" in vars(block) or not _is_as_added(block):
        yield
        return
    own: Callable[..., Tensor] = block.forward

    def forward(states: Tensor, *args: object, **keys: object) -> Tensor:
        if block.training and any(getattr(part, "p", 0) for part in modules_in(block)):
            return own(states, *args, **keys)
        with torch.autocast("cpu", enabled=False):
            return _pooled(block, states.to(block.output.LayerNorm.weight), mask)

    with own_attribute(block, "forward", forward):
        yield


class WithoutBlock(nn.Module):
    """Gives the same logits from the mean itself, for a format that can hold one.

    It takes the block out of `transformer`.
    """

    def __init__(self, transformer: PreTrainedModel) -> None:
        super().__init__()
        self.body, self.head = transformer.base_model, transformer.classifier
        self.block, self.pooler = self.body.encoder.layer.pop(-1), self.body.pooler
        self.body.pooler = None

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Optional[Tensor] = None
    ) -> Tensor:
        states = self.body(input_ids, attention_mask, token_type_ids=token_type_ids)[0]
        first = _pooled(self.block, states, attention_mask)
        return self.head(first if self.pooler is None else self.pooler(first))
