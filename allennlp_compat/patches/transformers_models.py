"""Changes in the models and optimizers of transformers since 4.20."""

import importlib
import inspect
import os
import sys
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Optional

from allennlp_compat.patch import around, patch
from allennlp_compat.patches.stored_weights import stale_buffers

# Old defaults hold only while AllenNLP builds something; other code keeps the new ones.
_host_is_building: ContextVar[bool] = ContextVar("host_is_building", default=False)


def _model_class() -> Any:
    return importlib.import_module("transformers.modeling_utils").PreTrainedModel


def _defaults_have_changed() -> bool:
    return "mean_resizing" in inspect.signature(_model_class().resize_token_embeddings).parameters


def _drop_stale_buffers(model: Any, state_dict: Any, prefix: str, *unused: Any) -> None:
    for key in stale_buffers(model, state_dict, prefix):
        del state_dict[key]


def _build_as_before(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not _host_is_building.get():
        return original(*args, **kwargs)
    import torch
    import transformers

    if kwargs.get("dtype") is None and kwargs.get("torch_dtype") is None:
        is_renamed = hasattr(transformers.PretrainedConfig(), "dtype")
        kwargs["dtype" if is_renamed else "torch_dtype"] = torch.float32
    # The newer kernel returns no attention weights, whatever `output_attentions` says.
    kwargs.setdefault("attn_implementation", "eager")
    # The model's own constructor may build submodels, which must follow the outer choice.
    token = _host_is_building.set(False)
    try:
        result = original(*args, **kwargs)
    finally:
        _host_is_building.reset(token)
    model = result[0] if isinstance(result, tuple) else result
    for parameter in model.parameters():
        # This mark turns `_init_weights` into a no-op, and `reinit_modules` with it.
        vars(parameter).pop("_is_hf_initialized", None)
    model.register_load_state_dict_pre_hook(_drop_stale_buffers)
    return result


@patch(
    "allennlp.common.from_params",
    "allennlp.common.cached_transformers",
    "allennlp.modules.token_embedders.pretrained_transformer_embedder",
    reason="transformers now keeps half precision, skips reinit_modules, returns no attention "
    "weights, and starts new tokens from the mean embedding",
    needed=_defaults_have_changed,
)
def old_model_defaults(module: ModuleType) -> None:
    if hasattr(module, "FromParams"):
        owner, name = module.FromParams, "from_params"
    elif hasattr(module, "PretrainedTransformerEmbedder"):
        owner, name = module.PretrainedTransformerEmbedder, "__init__"
    else:
        owner, name = module, "get"

    @around(owner, name)
    def build(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        token = _host_is_building.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            _host_is_building.reset(token)

    around(_model_class(), "from_pretrained")(_build_as_before)
    around(_model_class(), "_from_config")(_build_as_before)

    @around(_model_class(), "resize_token_embeddings")
    def resize(original: Any, *args: Any, **kwargs: Any) -> Any:
        if _host_is_building.get() and len(args) < 4:
            kwargs.setdefault("mean_resizing", False)
        return original(*args, **kwargs)


@patch(
    "allennlp.training.optimizers",
    reason="transformers removed AdamW, whose update differs from torch's",
    needed=lambda: not hasattr(importlib.import_module("transformers.optimization"), "AdamW"),
    before=True,
)
def huggingface_adamw(module: ModuleType) -> None:
    from allennlp_compat.adamw import AdamW

    for name in ("transformers", "transformers.optimization"):
        vars(sys.modules[name])["AdamW"] = AdamW


def _safetensors_file(model_name: str) -> Optional[str]:
    from transformers.utils import cached_file

    try:
        return cached_file(model_name, "model.safetensors")
    except OSError:
        return None


def _restore_tied_weights(state: dict[str, Any], model_name: str) -> None:
    """A safetensors file holds a tied weight under one name; the host's modules want all."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(model_name)
    model_class = getattr(transformers, (config.architectures or [""])[0], None)
    if model_class is None:
        return
    with torch.device("meta"):
        skeleton = model_class(config)
    names_of: dict[int, list[str]] = {}
    for name, parameter in skeleton.named_parameters(remove_duplicate=False):
        names_of.setdefault(id(parameter), []).append(name)
    for names in names_of.values():
        stored = [name for name in names if name in state]
        for name in names if stored else []:
            state.setdefault(name, state[stored[0]])


@patch(
    "allennlp.modules.transformer.transformer_module",
    reason="the host looks only for pytorch_model.bin, and models now come as safetensors",
    needed=lambda: hasattr(importlib.import_module("transformers.utils"), "SAFE_WEIGHTS_NAME"),
)
def safetensors_for_host_modules(module: ModuleType) -> None:
    @around(module.TransformerModule, "_get_pretrained_state_dict")
    def pretrained_state(
        original: Any,
        cls: Any,
        model_name: str,
        weights_path: Any = None,
        relevant_module: Any = None,
        ignore: Optional[list[str]] = None,
    ) -> Any:
        has_pickle = weights_path or os.path.isfile(os.path.join(model_name, "pytorch_model.bin"))
        path = None if has_pickle else _safetensors_file(model_name)
        if path is None:
            return original(cls, model_name, weights_path, relevant_module, ignore)
        from safetensors.torch import load_file

        state = load_file(path)
        _restore_tied_weights(state, model_name)
        patterns = (cls._pretrained_ignore if ignore is None else ignore) or []
        kept = {k: v for k, v in state.items() if not any(module.re.match(p, k) for p in patterns)}
        return cls._get_relevant_submodule_state(kept, relevant_module=relevant_module)
