"""From rows of tokens to what the model sees and what it must predict at each position."""

from allennlp_finetune.modeling.objectives.base import Objective
from allennlp_finetune.modeling.objectives.batch import NO_TARGET, TokenBatch, unpack
from allennlp_finetune.modeling.objectives.causal import CausalObjective, causal_labels
from allennlp_finetune.modeling.objectives.masked import MaskedObjective, Masker, ordinary_ids
from allennlp_finetune.modeling.objectives.seq2seq import Seq2SeqObjective

OBJECTIVES: dict[str, type[Objective]] = {
    objective.name: objective for objective in (CausalObjective, MaskedObjective, Seq2SeqObjective)
}
#: The name that the first release gave it.
Rows = TokenBatch

__all__ = [
    "NO_TARGET",
    "OBJECTIVES",
    "Masker",
    "Objective",
    "TokenBatch",
    "causal_labels",
    "ordinary_ids",
    "unpack",
]
