"""The heads that transformers can put on a pretrained body."""

from dataclasses import dataclass
from typing import Mapping, Optional

import transformers

from allennlp_finetune.modeling.objectives import OBJECTIVES


@dataclass(frozen=True)
class Head:
    name: str
    #: What a message calls a model with this head.
    noun: str
    #: transformers' class that builds such a model, and the config classes that it knows.
    auto_class: type
    known_configs: Mapping[type, type]
    #: Defaults for peft's `LoraConfig`.
    lora_defaults: Mapping[str, str]
    #: The task of `transformers.pipeline`, for a head whose labels come from the data.
    pipeline: Optional[str] = None


CLASSIFIER = Head(
    "sequence_classification",
    "classifier",
    transformers.AutoModelForSequenceClassification,
    transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    {"task_type": "SEQ_CLS"},
    "text-classification",
)
TAGGER = Head(
    "token_classification",
    "tagger",
    transformers.AutoModelForTokenClassification,
    transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    {"task_type": "TOKEN_CLS"},
    "token-classification",
)
HEADS = {
    CLASSIFIER.name: CLASSIFIER,
    TAGGER.name: TAGGER,
    **{
        name: Head(name, "language model", one.auto_class, one.known_configs, one.lora_defaults)
        for name, one in OBJECTIVES.items()
    },
}
