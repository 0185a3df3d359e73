"""Fine-tune Hugging Face transformers with AllenNLP. Importing this registers every component."""

import importlib.util
import os

import allennlp_compat

if importlib.util.find_spec("allennlp") is None:
    raise ImportError(
        "allennlp_finetune needs AllenNLP. Install it with: pip install --no-deps allennlp==2.10.1"
    )
if os.environ.get("ALLENNLP_COMPAT") != "0":
    allennlp_compat.install()  # for a checkout that is on the path but not installed

from allennlp_finetune import host, moved  # noqa: F401
from allennlp_finetune.commands import export_transformer, plan, recipe, report  # noqa: F401
from allennlp_finetune.data.labelled.reader import (
    TransformerClassifierReader,
    TransformerTaggerReader,
)
from allennlp_finetune.data.reader import TransformerLanguageModelReader
from allennlp_finetune.data.split_reader import SplitReader
from allennlp_finetune.inference.predictor import TransformerLanguageModelPredictor
from allennlp_finetune.inference.task_predictors import (
    TransformerClassifierPredictor,
    TransformerTaggerPredictor,
)
from allennlp_finetune.modeling.head import LanguageModelHead
from allennlp_finetune.modeling.model import TransformerLanguageModel
from allennlp_finetune.modeling.tasks.classifier import TransformerClassifier
from allennlp_finetune.modeling.tasks.tagger import TransformerTagger
from allennlp_finetune.training.adamw_8bit import AdamW8bit
from allennlp_finetune.training.export import ExportTransformer
from allennlp_finetune.training.generation_metrics import GenerationMetrics
from allennlp_finetune.training.optimizer import TransformerOptimizer
from allennlp_finetune.training.parallel.accelerator import FsdpAccelerator
from allennlp_finetune.training.recorder import RunRecorder
from allennlp_finetune.training.scheduler import CosineAnnealing
from allennlp_finetune.training.trainer import FinetuneTrainer
from allennlp_finetune.training.unfreeze import GradualUnfreeze

__all__ = [
    "AdamW8bit",
    "CosineAnnealing",
    "ExportTransformer",
    "FinetuneTrainer",
    "FsdpAccelerator",
    "GenerationMetrics",
    "GradualUnfreeze",
    "LanguageModelHead",
    "RunRecorder",
    "SplitReader",
    "TransformerClassifier",
    "TransformerClassifierPredictor",
    "TransformerClassifierReader",
    "TransformerLanguageModel",
    "TransformerLanguageModelPredictor",
    "TransformerLanguageModelReader",
    "TransformerOptimizer",
    "TransformerTagger",
    "TransformerTaggerPredictor",
    "TransformerTaggerReader",
]
