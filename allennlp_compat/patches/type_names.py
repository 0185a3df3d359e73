"""Leaves a type name to the project that had it first."""

import logging
from types import ModuleType
from typing import Callable, Optional

from allennlp_compat.patch import Original, around, patch

logger = logging.getLogger(__name__)

#: Type names that AllenNLP and allennlp-models have taken since 2.0.0, by their base class.
_LATER_TYPES = {
    "Activation": "gelu_fast gelu_new linear mish swish",
    "DatasetReader": "boolq flickr30k nlvr2 piqa_tt superglue_record "
    "transformer_superglue_rte vgqa",
    "Head": "nlvr2",
    "LearningRateScheduler": "constant constant_with_warmup "
    "cosine_hard_restarts_with_warmup cosine_with_warmup",
    "MatrixAttention": "scaled_dot_product",
    "Metric": "association_without_ground_truth fbeta_verbose independence "
    "nli separation sufficiency",
    "Model": "adversarial_bias_mitigator bias_mitigator_applicator "
    "feedforward_regression_adversary "
    "nlvr2 nlvr2_from_huggingface t5 transformer_classification_tt transformer_mc_tt vilbert_ir "
    "vilbert_ir_from_huggingface",
    "Optimizer": "huggingface_adafactor multi",
    "Predictor": "multitask nlvr2",
    "SpanExtractor": "max_pooling",
    "Subcommand": "checklist diff push-to-hf",
    "TrainerCallback": "adversarial_bias_mitigator_backward confidence_checks console_logger "
    "mixed_precision_backward sanity_checks should_validate_callback wandb",
    "Vocabulary": "from_pretrained_transformer from_pretrained_transformer_and_instances",
}


def _way_around(base: type, name: str, component: type) -> Optional[str]:
    """How a config names a component that leaves this name to a project, or None if it keeps it."""
    package = component.__module__.partition(".")[0]
    if package == "allennlp_finetune" and "." not in name:
        return f"{package}.{name}"
    is_later = name in _LATER_TYPES.get(base.__name__, "").split()
    if package in ("allennlp", "allennlp_models") and is_later:
        return f"{component.__module__}.{component.__name__}"
    return None


@patch(
    "allennlp.common.registrable",
    reason="a project cannot register a type name that the plugin, or a later AllenNLP, has taken",
)
def projects_keep_their_type_names(module: ModuleType) -> None:
    @around(module.Registrable, "register")
    def register(
        original: Original,
        base: type,
        name: str,
        constructor: Optional[str] = None,
        exist_ok: bool = False,
    ) -> Callable[[type], type]:
        registry = module.Registrable._registry[base]

        def add(component: type) -> type:
            if name in registry and not exist_ok:
                holder = registry[name][0]
                for loser, winner in ((component, holder), (holder, component)):
                    other_name = _way_around(base, name, loser)
                    if other_name and not _way_around(base, name, winner):
                        logger.warning(
                            f"The {base.__name__} type '{name}' is registered twice, and "
                            f"{winner.__module__}.{winner.__name__} is the one in use. "
                            f"For the other, write type: '{other_name}'."
                        )
                        if winner is holder:
                            return component
                        return original(base, name, constructor, True)(component)
            return original(base, name, constructor, exist_ok)(component)

        return add
