"""Stores the configs and tokenizers that a stock model loads by name, for its archive to carry."""

import json
import logging
from pathlib import Path

import torch
import transformers
from allennlp.common import cached_transformers
from allennlp.modules.token_embedders import PretrainedTransformerEmbedder

from allennlp_compat.building import todays_defaults
from allennlp_compat.patches import bundled_checkpoints as bundle
from allennlp_finetune.atomic import atomically

logger = logging.getLogger(__name__)


def bundle_checkpoints(model: torch.nn.Module, serialization_dir: Path) -> None:
    folder, config_file = serialization_dir / bundle.FOLDER, serialization_dir / "config.json"
    if folder.is_dir() or not config_file.is_file():
        return  # a recovered run has it already, and one with no config is never archived
    # Only a transformer inside the model gets its weights from the archive.
    held = {getattr(getattr(one, "config", None), "name_or_path", "") for one in model.modules()}
    cached = {spec.model_name: one.config for spec, one in cached_transformers._model_cache.items()}
    configs = {name: cached[name] for name in held & cached.keys()}
    # One that came out of an earlier archive is in no cache.
    embedders = (one for one in model.modules() if isinstance(one, PretrainedTransformerEmbedder))
    configs = {**{one.config.name_or_path: one.config for one in embedders}, **configs}
    text = config_file.read_text(encoding="utf-8")
    loaded = {name: one for (name, _), one in cached_transformers._tokenizer_cache.items()}
    tokenizers = [name for name in loaded if name in held or json.dumps(name) in text]
    if not configs and not tokenizers:
        return
    manifest: dict[str, dict[str, str]] = {"models": {}, "tokenizers": {}}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomically(folder) as partial:
        partial.mkdir()
        for index, (name, config) in enumerate(configs.items()):
            if type(config).__module__.startswith("transformers."):  # not remote code
                manifest["models"][name] = f"model_{index}"
                config.save_pretrained(str(partial / f"model_{index}"))
        for index, name in enumerate(tokenizers):
            try:
                # As it was loaded, since the archive's config changes it again in the same way.
                with todays_defaults():
                    keys = bundle.TOKENIZER_KEYS.get(name, {})
                    fresh = transformers.AutoTokenizer.from_pretrained(name, **keys)
            except OSError:  # it came out of an earlier archive
                fresh = loaded[name]
            try:
                fresh.save_pretrained(str(partial / f"tokenizer_{index}"))
                manifest["tokenizers"][name] = f"tokenizer_{index}"
            except (NotImplementedError, ValueError, TypeError) as error:
                logger.warning(f"The archive will need the tokenizer of {name!r} ({error}).")
        content = json.dumps({"format": bundle.FORMAT, **manifest})
        (partial / bundle.MANIFEST).write_text(content, encoding="utf-8")
