"""The patches, grouped by what changed. None imports a library until it is due."""

from allennlp_compat.patches import (  # noqa: F401
    bert_layers,
    bundled_checkpoints,
    config_overrides,
    host,
    model_collection,
    model_subclasses,
    old_configs,
    old_crf,
    old_imports,
    optional_packages,
    stored_weights,
    tokenizer_defaults,
    torch_changes,
    transformer_toolkit,
    transformers_models,
    transformers_tokenizers,
    type_names,
)
