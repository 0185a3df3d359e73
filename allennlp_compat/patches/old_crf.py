"""Calls into the CRF, and subclasses of it, that were written before AllenNLP 2.10."""

import inspect
from types import ModuleType
from typing import TYPE_CHECKING

from allennlp_compat.patch import Original, around, patch

if TYPE_CHECKING:
    from torch import nn


@patch(
    "allennlp.modules.conditional_random_field.conditional_random_field",
    reason="the CRF's two likelihoods have had the argument `transitions` only since 2.10",
)
def crf_without_transitions(module: ModuleType) -> None:
    crf = module.ConditionalRandomField
    counts = {"_input_likelihood": 3, "_joint_likelihood": 4}

    def add_transitions(
        original: Original, self: "nn.Module", *args: object, **keys: object
    ) -> object:
        if len(args) + len(keys) < counts[original.__name__] and "transitions" not in keys:
            if args:
                return original(self, args[0], self.transitions, *args[1:], **keys)
            keys["transitions"] = self.transitions
        return original(self, *args, **keys)

    def drop_transitions(
        original: Original, self: "nn.Module", *args: object, **keys: object
    ) -> object:
        is_new_call = len(args) > 1 and args[1] is self.transitions
        return original(self, *(args[:1] + args[2:] if is_new_call else args), **keys)

    def adapt_overrides(kind: type, **keys: object) -> None:
        super(crf, kind).__init_subclass__(**keys)
        for name in counts.keys() & vars(kind).keys():
            if "transitions" not in inspect.signature(vars(kind)[name]).parameters:
                around(kind, name)(drop_transitions)

    for name in counts:
        around(crf, name)(add_transitions)
    crf.__init_subclass__ = classmethod(adapt_overrides)
