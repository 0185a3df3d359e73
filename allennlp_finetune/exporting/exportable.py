"""Finds the transformer to export in an AllenNLP model, with all that belongs to it."""

import copy
from dataclasses import dataclass
from typing import Optional

import torch
import transformers
from allennlp.common import cached_transformers
from allennlp.common.checks import ConfigurationError
from allennlp.modules.seq2vec_encoders import BertPooler
from allennlp.modules.token_embedders import PretrainedTransformerEmbedder
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from allennlp_finetune.exporting.merging import merged_copy
from allennlp_finetune.modeling.loading import load_options
from allennlp_finetune.modeling.model import TransformerLanguageModel


@dataclass(frozen=True)
class Exportable:
    transformer: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    #: peft's handle, where the model has adapters.
    adapted: Optional[torch.nn.Module] = None
    #: The trained copy that AllenNLP's `bert_pooler` keeps of the transformer's own pooler.
    pooler: Optional[torch.nn.Module] = None
    #: The whole pretrained model, where the embedder keeps only its `sub_module`.
    parent_name: Optional[str] = None

    def whole_model(self) -> PreTrainedModel:
        """A plain transformers model with the trained weights. The live model is not changed."""
        if self.adapted is not None:
            return merged_copy(self.adapted)
        if self.parent_name is not None:
            parent = transformers.AutoModel.from_pretrained(
                self.parent_name, **load_options(torch.float32)
            )
            parent.resize_token_embeddings(len(self.transformer.get_input_embeddings().weight))
            self.trained_part_of(parent).load_state_dict(self.transformer.state_dict())
            return parent
        if self.pooler is not None:
            whole = copy.copy(self.transformer)
            whole._modules = {**whole._modules, "pooler": self.pooler}
            return whole
        return self.transformer

    def trained_part_of(self, whole: PreTrainedModel) -> PreTrainedModel:
        if self.parent_name is None:
            return whole
        names = self.transformer.state_dict().keys()
        return next(child for child in whole.children() if child.state_dict().keys() == names)


def _from_embedder(embedder: PretrainedTransformerEmbedder, model: torch.nn.Module) -> Exportable:
    transformer, name = embedder.transformer_model, embedder.config.name_or_path
    # The embedder keeps no tokenizer, but sized itself to one that AllenNLP still has cached.
    cached = [t for (key, _), t in cached_transformers._tokenizer_cache.items() if key == name]
    rows = len(transformer.get_input_embeddings().weight)
    tokenizer = next((t for t in cached if len(t) == rows), None)
    poolers = [module.pooler for module in model.modules() if isinstance(module, BertPooler)]
    own_pooler = getattr(transformer, "pooler", None)
    is_whole = type(transformer) is transformers.MODEL_MAPPING.get(type(embedder.config), None)
    return Exportable(
        transformer,
        tokenizer or cached_transformers.get_tokenizer(name),
        pooler=poolers[0] if len(poolers) == 1 and type(poolers[0]) is type(own_pooler) else None,
        parent_name=None if is_whole or not embedder.config.is_encoder_decoder else name,
    )


def find_exportable(model: torch.nn.Module, module: Optional[str], adapter: bool) -> Exportable:
    kinds = (TransformerLanguageModel, PretrainedTransformerEmbedder, transformers.PreTrainedModel)
    found: dict[str, torch.nn.Module] = {}
    for path, child in model.named_modules():
        if isinstance(child, kinds) and not any(not p or path.startswith(p + ".") for p in found):
            found[path] = child
    chosen = [path for path in found if module is None or f"{path}.".startswith(f"{module}.")]
    if not found:
        raise ConfigurationError(
            f"{type(model).__name__} has no Hugging Face transformer to export. That takes a "
            "transformer_lm model or a pretrained_transformer embedder."
        )
    if len(chosen) != 1:
        raise ConfigurationError(
            f"'module' is {module!r}, but must say which transformer to export: "
            f"one of {list(found)}."
        )
    owner = found[chosen[0]]
    if isinstance(owner, TransformerLanguageModel):
        exportable = Exportable(owner.transformer, owner.tokenizer, owner.adapted)
    elif isinstance(owner, PretrainedTransformerEmbedder):
        exportable = _from_embedder(owner, model)
    else:
        exportable = Exportable(owner, cached_transformers.get_tokenizer(owner.name_or_path))
    if adapter and exportable.adapted is None:
        raise ConfigurationError(
            "'adapter_only' is set, but the model has no 'lora'. Leave it out to export the model."
        )
    return exportable
