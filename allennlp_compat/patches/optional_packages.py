"""Lets the host start without the packages that only some of its features use."""

import builtins
import importlib
from types import ModuleType, SimpleNamespace
from typing import Any, Callable, Optional, Sequence

from allennlp_compat.patch import patch

INSTALL_COMMANDS = {
    "torchvision": "pip install torchvision",
    "fairscale": "pip install fairscale",
    "wandb": "pip install wandb",
    "conllu": "pip install conllu",
    "ftfy": "pip install ftfy",
    "word2number": "pip install word2number",
}


class _Absent(type):
    """A class that can be named, subclassed and looked into, but not called."""

    _message: str

    def __getattr__(cls, name: str) -> "_Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return _absent(name, cls._message)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise ImportError(cls._message)


def _absent(name: str, message: str) -> _Absent:
    return _Absent(name, (), {"_message": message})


class _Deferred:
    """What `load` gives, once that is looked into or called."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = load

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._load(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._load()(*args, **kwargs)


def _import_with(module: ModuleType, function: Callable[..., Any]) -> None:
    # The module gets its own `__import__`, so no stand-in enters sys.modules, where other
    # libraries would take it for the real package.
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": function}


def _on_failed_import(
    module: ModuleType, fallback: Callable[[str, Sequence[str], Exception], Optional[Any]]
) -> None:
    def tolerant_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        try:
            found = builtins.__import__(name, globals, locals, fromlist, level)
            for member in fromlist or ():
                if member != "*" and not hasattr(found, member):
                    raise ImportError(f"cannot import name {member!r} from {name!r}")
            return found
        except (ImportError, RuntimeError) as error:  # torchvision built for another torch
            stand_in = fallback(name, fromlist or (), error)
            if stand_in is None:
                raise
            return stand_in

    _import_with(module, tolerant_import)


@patch(
    "allennlp.data.image_loader",
    "allennlp.modules.vision.grid_embedder",
    "allennlp.modules.vision.region_detector",
    "allennlp.nn.checkpoint.fairscale_checkpoint_wrapper",
    "allennlp.nn.parallel.fairscale_fsdp_accelerator",
    "allennlp.training.callbacks.wandb",
    "allennlp_models.generation.dataset_readers.cnn_dm",
    "allennlp_models.rc.dataset_readers.drop",
    "allennlp_models.structured_prediction.dataset_readers.universal_dependencies",
    reason="torchvision, fairscale and others are imported at start-up, though few runs use them",
    before=True,
)
def optional_imports(module: ModuleType) -> None:
    def stand_in(name: str, members: Sequence[str], error: Exception) -> Optional[Any]:
        package = name.partition(".")[0]
        if package not in INSTALL_COMMANDS:
            return None
        return _absent(
            package,
            f"This AllenNLP feature needs {package}, which could not be imported ({error}). "
            f"Install it with: {INSTALL_COMMANDS[package]}",
        )

    _on_failed_import(module, stand_in)


@patch(
    "allennlp.training.metrics.auc",
    "allennlp.training.metrics.evalb_bracketing_scorer",
    "allennlp.training.metrics.spearman_correlation",
    reason="three metrics make every command import nltk, scikit-learn and scipy.stats",
    before=True,
)
def deferred_imports(module: ModuleType) -> None:
    members = {"nltk": "Tree", "sklearn": "metrics", "scipy.stats": "stats"}

    def deferring_import(name: str, *args: Any) -> Any:
        if name not in members:
            return builtins.__import__(name, *args)
        member = _Deferred(lambda: getattr(builtins.__import__(name, *args), members[name]))
        return SimpleNamespace(**{members[name]: member})

    _import_with(module, deferring_import)


@patch(
    "allennlp.common.push_to_hf",
    reason="huggingface_hub removed HfFolder and Repository, which the host imports at start-up",
    needed=lambda: not hasattr(importlib.import_module("huggingface_hub"), "Repository"),
    before=True,
)
def removed_hub_classes(module: ModuleType) -> None:
    message = (
        "`allennlp push-to-hf` needs classes that huggingface_hub has removed. "
        "Upload with: hf upload <repository> <serialization_dir>"
    )

    def stand_in(name: str, members: Sequence[str], error: Exception) -> Optional[Any]:
        if name != "huggingface_hub":
            return None
        return SimpleNamespace(**{member: _absent(member, message) for member in members})

    _on_failed_import(module, stand_in)
