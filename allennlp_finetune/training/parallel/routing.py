"""Whether every pass of a model goes the same way, which workers that share gradients rely on."""

from typing import Optional

from torch import nn

from allennlp_finetune.modeling.base import TransformerModel
from allennlp_finetune.planning.tracing import trace


def layer_drop_key(model: nn.Module) -> Optional[str]:
    """The field of a transformer's config by which training skips blocks at random."""
    configs = (getattr(module, "config", None) for module in model.modules())
    fields = (item for config in configs for item in getattr(config, "__dict__", {}).items())
    return next((key for key, value in fields if "layerdrop" in key and value), None)


def has_separate_experts(model: nn.Module) -> bool:
    """An expert that is a module of its own has no gradient when no token is sent to it."""
    lists = (nn.ModuleList, nn.ModuleDict)
    return any("expert" in name and isinstance(one, lists) for name, one in model.named_modules())


def may_leave_weights_unused(model: nn.Module) -> bool:
    """Of any model but our own it cannot be known: BERT's pooler is idle in the stock embedder."""
    is_ours = isinstance(model, TransformerModel) and type(model).__module__.startswith(
        "allennlp_finetune."
    )
    if not is_ours or layer_drop_key(model) or has_separate_experts(model):
        return True
    found = trace(model.transformer, "transformer", ())
    used = {} if found is None else found.first_fed(())
    return any(w.requires_grad and name not in used for name, w in model.named_parameters())
