"""Turns minutes into steps before the run, so that its config gives the same model again."""

import math
import time
from typing import NamedTuple

import torch
import transformers
from allennlp.common.checks import ConfigurationError
from transformers import PretrainedConfig

from allennlp_finetune.backbone.speedups import linear

# The share of the measured rate that a whole pass reaches.
_EFFICIENCY = 0.7
# In seconds: to start a step, and for each weight to load, save, export and check it.
_STEP, _WEIGHT = 0.03, 3e-7
# Loading, checks and the report, which do not grow with the model. This and the step's start
# are those of a slow machine, since a run should end early and not late.
_OVERHEAD = 10.0
# What a forward pass in bf16 costs on a processor that has it, at most, of one in fp32.
_BF16_COST = 0.6


def lowered_cost() -> float:
    """Of a pass over the training rows, which is not validation and so may be in bf16."""
    return _BF16_COST if linear.has_native_bf16() else 1.0


def _product_rate() -> float:
    """FLOPs a second in fp32. A run in bf16 ends early, and not late."""
    device = "cuda" if torch.cuda.device_count() else "cpu"
    factor = torch.ones(1024, 1024, device=device)
    multiply = linear.product if device == "cpu" and linear.is_onednn_faster() else torch.mm
    seconds = []
    with torch.no_grad():
        for _ in range(7):
            started = time.perf_counter()
            float(multiply(factor, factor)[0, 0])
            seconds.append(time.perf_counter() - started)
    return 2 * 1024**3 / sorted(seconds)[3]


class Budget(NamedTuple):
    minutes: float
    #: What is left for passes over the data.
    seconds: float
    #: For one token's forward pass.
    token_seconds: float

    @classmethod
    def of(cls, minutes: float, used: float, config: PretrainedConfig, writes: bool) -> "Budget":
        """`used` is in seconds. A model that `writes` also projects on its vocabulary."""
        with torch.device("meta"):
            body = transformers.AutoModel.from_config(config)
        weights, table = body.num_parameters(), body.get_input_embeddings().weight.numel()
        flops = 2 * (weights if writes else weights - table)
        seconds = 60 * minutes - used - _OVERHEAD - _WEIGHT * weights
        return cls(minutes, seconds, flops / (_EFFICIENCY * _product_rate()))

    def after(self, tokens: float, what: str) -> "Budget":
        """Less the forward passes that the run cannot do without."""
        left = self.seconds - tokens * self.token_seconds
        if left < 0:
            needed = math.ceil(10 * (self.minutes - left / 60)) / 10
            raise ConfigurationError(
                f"--minutes is {self.minutes:g}, but {what} takes about {needed:g} minutes here, "
                "with loading and saving. Raise it, or use fewer rows or a smaller --model."
            )
        return self._replace(seconds=left)

    def steps(self, tokens_a_step: float) -> int:
        """A trained token counts as three that only go forward."""
        return int(self.seconds / (tokens_a_step * self.token_seconds + _STEP))
