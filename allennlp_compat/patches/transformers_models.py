"""Changes in the models and optimizers of transformers since 4.20."""

import importlib
import inspect
import sys
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Iterator

from allennlp_compat.patch import around, patch
from allennlp_compat.patches.stored_weights import stale_buffers

# Old defaults hold only while AllenNLP builds something; other code keeps the new ones.
_host_is_building: ContextVar[bool] = ContextVar("host_is_building", default=False)


@contextmanager
def _set(flag: ContextVar[bool], value: bool) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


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
    with _set(_host_is_building, False):
        result = original(*args, **kwargs)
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
        with _set(_host_is_building, True):
            return original(*args, **kwargs)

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


def _layers_return_tensors() -> bool:
    layer = importlib.import_module("transformers.models.bert.modeling_bert").BertLayer
    return "output_attentions" not in inspect.signature(layer.forward).parameters


_inside_own_encoder: ContextVar[bool] = ContextVar("inside_own_encoder", default=False)
_BERT_FAMILIES = {
    "bert": "Bert",
    "electra": "Electra",
    "roberta": "Roberta",
    "xlm_roberta": "XLMRoberta",
}


@patch(
    "allennlp.common.cached_transformers",
    reason="BERT's layers now return a tensor, so `layer(x)[0]` silently takes the first row",
    needed=_layers_return_tensors,
)
def bert_layers_return_tuples(module: ModuleType) -> None:
    for family, prefix in _BERT_FAMILIES.items():
        modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")

        @around(getattr(modeling, f"{prefix}Encoder"), "forward")
        def forward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            with _set(_inside_own_encoder, True):
                return original(*args, **kwargs)

        @around(getattr(modeling, f"{prefix}Layer"), "__call__")
        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            output = original(*args, **kwargs)
            return output if _inside_own_encoder.get() or isinstance(output, tuple) else (output,)
