"""Runs a transformer's lowest blocks alone, or the rest of it without them.

A boundary is a count of blocks. Its hidden state is the output of the last of them.

    embeddings -> block 0 -> block 1 | block 2 -> head
                          boundary 2 ^
"""

import functools
import inspect
from contextlib import ExitStack, contextmanager, suppress
from typing import Callable, Collection, Iterator, Optional, Sequence

import torch
from torch import Tensor, nn

from allennlp_finetune.copies import tensors_in, twin
from allennlp_finetune.modeling.speedups.linear import onednn_products
from allennlp_finetune.training.freezing.rows import Call


class EnoughComputed(Exception):
    """Ends a pass from inside, once all that was wanted of it is there."""


class Bottom:
    def __init__(self, transformer: nn.Module, block_paths: Sequence[str], speedups: bool) -> None:
        self.transformer, self._paths, self._speedups = transformer, block_paths, speedups
        #: It shares the weights. No hook of the training pass, and no dropout, reaches it.
        self.twin = twin(transformer)
        self._blocks = [transformer.get_submodule(path) for path in block_paths]
        self.depth = len(block_paths)
        self._arguments = list(inspect.signature(transformer.forward).parameters)
        #: How many values a block returns beside the hidden state, or None for a bare tensor.
        self._extra_outputs: Optional[int] = None

    def follow_tensors(self) -> None:
        """A callback may have given the model a new tensor, where the twin has the old one."""
        for name, part in self.twin.named_modules():
            own = self.transformer.get_submodule(name)
            for key, weight in own.named_parameters(recurse=False):
                getattr(part, key).data = weight.data
            for key, buffer in own.named_buffers(recurse=False):
                part._buffers[key] = buffer.clone()

    @torch.no_grad()
    def hidden_states(self, call: Call, boundaries: Collection[int]) -> dict[int, Tensor]:
        found = {}

        def note(boundary: int, block: nn.Module, args: object, output: Sequence[Tensor]) -> None:
            self._extra_outputs = None if isinstance(output, Tensor) else len(output) - 1
            found[boundary] = next(tensors_in(output)).clone()  # the next block may write into it
            if boundary == max(boundaries):
                raise EnoughComputed

        with ExitStack() as stack, suppress(EnoughComputed):
            if self._speedups:
                stack.enter_context(onednn_products(self.twin))
            for boundary in boundaries:
                block = self.twin.get_submodule(self._paths[boundary - 1])
                stack.enter_context(block.register_forward_hook(functools.partial(note, boundary)))
            self.twin(**call)
        return found

    @contextmanager
    def skipped(self, boundary: int, look_up: Callable[[Call], Optional[Tensor]]) -> Iterator[None]:
        """In each call, the blocks below `boundary` give what `look_up` has, if it has anything.

        The model's own code still makes the masks and positions for the blocks above.
        """
        hidden: Optional[Tensor] = None

        def begin(module: nn.Module, args: tuple[object, ...], keys: Call) -> None:
            nonlocal hidden
            hidden = look_up({**dict(zip(self._arguments, args)), **keys})

        def forward(own: Callable[..., object], *args: object, **keys: object) -> object:
            if hidden is None:
                return own(*args, **keys)
            extra = self._extra_outputs
            return hidden if extra is None else (hidden, *[None] * extra)

        with ExitStack() as stack:
            stack.enter_context(self.transformer.register_forward_pre_hook(begin, with_kwargs=True))
            for block in self._blocks[:boundary]:
                attributes = vars(block)
                if "forward" in attributes:
                    stack.callback(attributes.update, forward=attributes["forward"])
                else:
                    stack.callback(attributes.pop, "forward")
                attributes["forward"] = functools.partial(forward, block.forward)
            yield
