"""Writes the transformer inside an AllenNLP model as a Hugging Face folder."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

import torch
import transformers
from allennlp.common import cached_transformers
from allennlp.common.checks import ConfigurationError
from allennlp.modules.seq2vec_encoders import BertPooler
from allennlp.modules.token_embedders import PretrainedTransformerEmbedder

from allennlp_finetune.atomic import publish, remove, staged
from allennlp_finetune.modeling.loading import load_options
from allennlp_finetune.modeling.lora import merged_copy
from allennlp_finetune.modeling.model import TransformerLanguageModel

FORMAT = 1
MANIFEST = "allennlp_finetune.json"
# One weights file, so that replacing it is one atomic step.
_NO_SHARDS = "100000GB"


@dataclass(frozen=True)
class Exportable:
    transformer: Any
    tokenizer: Any
    #: peft's handle, where the model has adapters.
    adapted: Any = None
    #: The trained copy that AllenNLP's `bert_pooler` keeps of the transformer's own pooler.
    pooler: Any = None
    #: The whole pretrained model, where the embedder keeps only its `sub_module`.
    parent_name: Optional[str] = None

    def whole_model(self) -> Any:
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

    def trained_part_of(self, whole: Any) -> Any:
        if self.parent_name is None:
            return whole
        names = self.transformer.state_dict().keys()
        return next(child for child in whole.children() if child.state_dict().keys() == names)


def _from_embedder(embedder: Any, model: torch.nn.Module) -> Exportable:
    transformer, name = embedder.transformer_model, embedder.config.name_or_path
    # The embedder keeps no tokenizer, but sized itself to one that the host still has cached.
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
    found: dict[str, Any] = {}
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


def _exported_files(directory: Path) -> list[str]:
    """What an earlier export wrote there. Any other folder that holds files is refused."""
    if (directory / MANIFEST).is_file():
        return json.loads((directory / MANIFEST).read_text(encoding="utf-8"))["files"]
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ConfigurationError(
            f"The export's directory {str(directory)!r} holds files that are no earlier export, "
            "and they would be overwritten. Choose a new or empty directory."
        )
    return []


def check_destination(directory: Path) -> None:
    _exported_files(directory)


def export(exportable: Exportable, directory: Path, adapter: bool, verify: bool = False) -> float:
    """Write or refresh the folder. With `verify`, returns how far the reloaded outputs differ."""
    directory = directory.resolve()
    old_files = _exported_files(directory)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with staged(directory) as partial:
        saved = exportable.adapted if adapter else exportable.whole_model()
        saved.save_pretrained(str(partial), **({} if adapter else {"max_shard_size": _NO_SHARDS}))
        exportable.tokenizer.save_pretrained(str(partial))
        files = sorted(path.name for path in partial.iterdir())
        manifest = json.dumps({"format": FORMAT, "files": files})
        (partial / MANIFEST).write_text(manifest, encoding="utf-8")
        difference = _compare_reloaded(exportable, saved, partial) if verify else 0.0
        if not old_files:
            publish(partial, directory)
            return difference
        # Within a run only the weights differ, so the folder is whole between any two renames.
        for path in sorted(partial.iterdir(), key=lambda path: path.name == MANIFEST):
            if path.is_dir():
                remove(directory / path.name)
            publish(path, directory / path.name)
    for name in set(old_files).difference(files):
        remove(directory / Path(name).name)
    return difference


def _compare_reloaded(exportable: Exportable, saved: Any, folder: Path) -> float:
    live = exportable.transformer
    dtype = load_options(live.get_input_embeddings().weight.dtype)
    if saved is exportable.adapted:
        import peft

        base = type(live).from_pretrained(live.config.name_or_path, **dtype)
        if len(base.get_input_embeddings().weight) != live.config.vocab_size:
            base.resize_token_embeddings(live.config.vocab_size)
        reloaded = peft.PeftModel.from_pretrained(base, str(folder))
    else:
        reloaded = exportable.trained_part_of(type(saved).from_pretrained(str(folder), **dtype))

    sample = "The quick brown fox jumps."
    ids = exportable.tokenizer.encode(sample)
    if transformers.AutoTokenizer.from_pretrained(str(folder)).encode(sample) != ids:
        raise RuntimeError("The exported tokenizer gives other ids; nothing was exported.")
    inputs = {"input_ids": torch.tensor([ids[:8]], device=live.device)}
    if getattr(live.config, "is_encoder_decoder", False) and exportable.parent_name is None:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        expected = live.eval()(**inputs)[0]
        actual = reloaded.to(live.device).eval()(**inputs)[0]
    difference = float((actual - expected).abs().max())
    tolerance = max(1e-4, 16 * torch.finfo(expected.dtype).eps)
    if not difference <= tolerance * max(1.0, float(expected.abs().max())):
        raise RuntimeError(
            f"The reloaded model's outputs differ from the archive's by {difference:.3g}; "
            "nothing was exported."
        )
    return difference
