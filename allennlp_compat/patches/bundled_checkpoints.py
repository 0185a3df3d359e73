"""Opens an archive from the configs and tokenizers that it carries, where it carries any.

The plugin writes them. They are read here, so that a stock model's archive needs no plugin.
"""

import inspect
import json
import sys
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Iterator, Mapping, Optional

from allennlp_compat.patch import around, patch

FORMAT = 1
# AllenNLP archives `vocabulary/` whole, and skips hidden files when it reads it.
FOLDER = Path("vocabulary", ".pretrained")
MANIFEST = "manifest.json"
_LOCATING_KEYS = ("revision", "subfolder", "token", "use_auth_token", "cache_dir")
#: For each tokenizer that was asked for by name, the keys that say where it lies.
TOKENIZER_KEYS: dict[str, dict[str, object]] = {}

_Folders = Mapping[str, Mapping[str, str]]
_bundled: ContextVar[Optional[_Folders]] = ContextVar("bundled", default=None)


def _folder_of(kind: str, name: str) -> Optional[str]:
    return (_bundled.get() or {}).get(kind, {}).get(name)


def _local(keys: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in keys.items() if key not in _LOCATING_KEYS}


def _forget(folders: _Folders) -> None:
    """The folders are temporary. An export looks for a tokenizer under its model's name."""
    cached = sys.modules.get("allennlp.common.cached_transformers")
    if cached is None:
        return
    for spec in [s for s in cached._model_cache if s.model_name in folders["models"].values()]:
        del cached._model_cache[spec]
    names = {folder: name for name, folder in folders["tokenizers"].items()}
    for folder, options in [key for key in cached._tokenizer_cache if key[0] in names]:
        tokenizer = cached._tokenizer_cache.pop((folder, options))
        cached._tokenizer_cache.setdefault((names[folder], options), tokenizer)


@contextmanager
def _reading_from(serialization_dir: str) -> Iterator[None]:
    root = Path(serialization_dir, FOLDER)
    if not (root / MANIFEST).is_file():
        yield
        return
    manifest = json.loads((root / MANIFEST).read_text(encoding="utf-8"))
    if manifest["format"] > FORMAT:
        raise ValueError(f"{root} is in format {manifest['format']}. Upgrade allennlp_finetune.")
    folders = {
        kind: {name: str(root / Path(folder).name) for name, folder in manifest[kind].items()}
        for kind in ("models", "tokenizers")
    }
    token = _bundled.set(folders)
    try:
        yield
    finally:
        _bundled.reset(token)
        _forget(folders)


def _without_weights(folder: str, keys: Mapping[str, object]) -> object:
    """AllenNLP's `load_weights=False` loses the constructor's keys, such as `add_pooling_layer`."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, **keys)
    kinds = transformers.MODEL_MAPPING[type(config)]
    kind = kinds[0] if isinstance(kinds, (list, tuple)) else kinds
    taken = {*inspect.signature(kind).parameters, "attn_implementation", "dtype", "torch_dtype"}
    return transformers.AutoModel.from_config(config, **{k: keys[k] for k in taken & keys.keys()})


def _redirect(module: ModuleType) -> None:
    @around(module, "get")
    def get(original: Callable[..., Any], *args: object, **kwargs: object) -> object:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        folder = _folder_of("models", given["model_name"])
        if folder is None:
            return original(*args, **kwargs)
        spec = module.TransformerSpec(folder, None, None, None)
        if spec not in module._model_cache:
            module._model_cache[spec] = _without_weights(folder, _local(given.get("kwargs", {})))
        model = original(folder, given["make_copy"])
        model.name_or_path = model.config.name_or_path = given["model_name"]
        return model

    @around(module, "get_tokenizer")
    def get_tokenizer(original: Callable[..., object], model_name: str, **kwargs: object) -> object:
        folder = _folder_of("tokenizers", model_name)
        if folder is not None:
            return original(folder, **_local(kwargs))
        kept = (*_LOCATING_KEYS, "trust_remote_code")
        TOKENIZER_KEYS[model_name] = {key: kwargs[key] for key in kept if key in kwargs}
        return original(model_name, **kwargs)


@patch(
    "allennlp.common.cached_transformers",
    "allennlp.models.archival",
    reason="an archive that carries its transformer's config and tokenizer loads them by name",
)
def bundled_checkpoints(module: ModuleType) -> None:
    if hasattr(module, "get_tokenizer"):
        return _redirect(module)

    @around(module, "_load_dataset_readers")
    def load_readers(original: Callable[..., object], config: object, folder: str) -> object:
        with _reading_from(folder):
            return original(config, folder)

    @around(module, "_load_model")
    def load_model(
        original: Callable[..., object], config: object, weights: str, folder: str, device: int
    ) -> object:
        with _reading_from(folder):
            return original(config, weights, folder, device)
