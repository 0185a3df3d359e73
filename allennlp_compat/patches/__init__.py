"""The patches, grouped by the library that changed. None imports a library until it is due."""

from allennlp_compat.patches import (  # noqa: F401
    bundled_checkpoints,
    host,
    model_collection,
    optional_packages,
    stored_weights,
    torch_changes,
    transformer_toolkit,
    transformers_models,
    transformers_tokenizers,
)
