"""Config keys and type names of AllenNLP's earlier releases, and what has taken their place."""

import logging
from contextvars import ContextVar
from typing import (
    Any,
    Callable,
    Collection,
    ContextManager,
    Mapping,
    MutableMapping,
    NamedTuple,
    Optional,
)

from allennlp_compat.patch import holding

logger = logging.getLogger(__name__)


class OldKey(NamedTuple):
    last_release: str
    advice: str
    #: From the old key's value to the keys that mean the same. Without it, the key is refused.
    translate: Optional[Callable[[Any], dict[str, object]]] = None


def _renamed(last_release: str, name: str) -> OldKey:
    return OldKey(last_release, f"Use '{name}'.", lambda value: {name: value})


def _idle(last_release: str) -> OldKey:
    return OldKey(last_release, "Remove it; it has no effect.", lambda value: {})


def _kept_checkpoints(count: Optional[int]) -> dict[str, object]:
    return {"keep_most_recent_by_count": None if count is None or count < 0 else count}


def _writer_keys(keys: Mapping[str, object]) -> dict[str, object]:
    new_names = {"histogram_interval": "distribution_interval"}
    given = {new_names.get(key, key): value for key, value in dict(keys).items()}
    return {"should_log_parameter_statistics": True, **given}


def _refused(last_release: str, keys: str, advice: str) -> dict[str, OldKey]:
    return dict.fromkeys(keys.split(), OldKey(last_release, advice))


#: By the class or function that took them. They hold for its subclasses too.
OLD_KEYS: dict[str, dict[str, OldKey]] = {
    "allennlp.training.checkpointer.Checkpointer": {
        "num_serialized_models_to_keep": OldKey(
            "2.4", "Use 'keep_most_recent_by_count'; null keeps all.", _kept_checkpoints
        ),
        "model_save_interval": _renamed("2.4", "save_every_num_seconds"),
        "keep_serialized_model_every_num_seconds": OldKey(
            "2.4",
            "Keep all checkpoints with 'keep_most_recent_by_count': null, or the youngest with "
            "'keep_most_recent_by_age'.",
        ),
    },
    "allennlp.training.gradient_descent_trainer.GradientDescentTrainer": {
        "run_sanity_checks": _renamed("2.4", "run_confidence_checks"),
        "trainer_callbacks": _renamed("2.1", "callbacks"),
        **_refused(
            "1.5",
            "batch_callbacks epoch_callbacks end_callbacks",
            "Make each a TrainerCallback, and list it in 'callbacks'.",
        ),
        **_refused(
            "1.5",
            "tensorboard_writer summary_interval histogram_interval should_log_learning_rate "
            "should_log_parameter_statistics",
            "Add { type: 'tensorboard' } to 'callbacks', and set it there.",
        ),
        **_refused(
            "0.9",
            "num_serialized_models_to_keep keep_serialized_model_every_num_seconds "
            "model_save_interval",
            "Set it in the trainer's 'checkpointer'.",
        ),
    },
    "allennlp.training.callbacks.tensorboard.TensorBoardCallback": {
        "tensorboard_writer": OldKey("2.1", "Give its keys to the callback itself.", _writer_keys)
    },
    "allennlp.training.util.get_metrics": dict.fromkeys(
        ("world_size", "cuda_device"), _idle("2.6")
    ),
    "allennlp.common.lazy.Lazy": {"contructor_extras": _renamed("2.6", "constructor_extras")},
    "allennlp.common.model_card.ModelCard": _refused(
        "2.0", "archive_file overrides", "Set it in 'model_usage'."
    ),
    "allennlp.data.tokenizers.pretrained_transformer_tokenizer.PretrainedTransformerTokenizer": {
        "stride": _idle("2.2")
    },
    "allennlp.modules.transformer.t5.T5": _refused(
        "2.6", "beam_size max_decoding_steps", "Set 'beam_size' and 'max_steps' in 'beam_search'."
    ),
    "allennlp.nn.checkpoint.fairscale_checkpoint_wrapper.FairScaleCheckpointWrapper": {
        "maintain_forward_counter": _idle("2.8")
    },
    "allennlp.data.dataset_readers.dataset_reader.DatasetReader": {
        "lazy": OldKey(
            "1.5",
            "If it was true, replace it with 'max_instances_in_memory': 10000, or another size, in "
            "the data loader. Otherwise the data is read only once, and a reader that samples at "
            "random gives the same samples in every epoch. If it was false, remove it.",
        ),
        "cache_directory": OldKey("1.5", "Remove it; instances are no longer cached."),
        "manual_multi_process_sharding": OldKey("1.5", "Use 'manual_multiprocess_sharding'."),
    },
    "allennlp.data.data_loaders.multiprocess_data_loader.MultiProcessDataLoader": {
        "sampler": OldKey("1.5", "Use 'shuffle' with 'batch_size', or a 'batch_sampler'."),
        "multiprocessing_context": OldKey("1.5", "Use 'start_method'."),
        **_refused("1.5", "pin_memory timeout worker_init_fn", "Remove it."),
    },
    "allennlp.commands.train.TrainModel": _refused(
        "0.9", "iterator validation_iterator", "Use 'data_loader' and 'validation_data_loader'."
    ),
}
DISTRIBUTED_KEYS = {
    "master_address": OldKey("1.5", "Use 'primary_address'."),
    "master_port": OldKey("1.5", "Use 'primary_port'."),
}

#: By base class and old type name. They hold only while nobody has registered that name.
RENAMED_TYPES = {
    ("Metric", "demographic_parity_without_ground_truth"): "association_without_ground_truth"
}
GONE_TYPES = {
    ("BatchSampler", "basic"): "Give the data loader 'batch_size' and 'shuffle' in its place.",
    ("DataLoader", "default"): "Use 'multiprocess'.",
    ("DataLoader", "pytorch_dataloader"): "Use 'multiprocess'.",
    ("Trainer", "default"): "Use 'gradient_descent'.",
}

_refusals: ContextVar[Optional[list[str]]] = ContextVar("refusals", default=None)


def collecting_refusals(refusals: list[str]) -> ContextManager[None]:
    """A refused key is then noted and left out, so that one try finds them all."""
    return holding(_refusals, refusals)


def _refuse(message: str) -> None:
    from allennlp.common.checks import ConfigurationError

    refusals = _refusals.get()
    if refusals is None:
        raise ConfigurationError(message)
    refusals.append(message)


def old_keys_of(component: type) -> dict[str, OldKey]:
    names = (f"{one.__module__}.{one.__qualname__}" for one in component.__mro__)
    return {key: old for name in names for key, old in OLD_KEYS.get(name, {}).items()}


def update(
    keys: MutableMapping[str, object],
    old_keys: Mapping[str, OldKey],
    path: str,
    taken: Collection[str] = (),
) -> None:
    """Translate or refuse the old keys, in place. Those that are `taken` are a project's own."""
    for key in [key for key in keys if key in old_keys and key not in taken]:
        old, value = old_keys[key], keys.pop(key)
        message = f"'{path}{key}' (set to {value!r}) was last read by AllenNLP {old.last_release}."
        if old.translate is None and value is not None:
            _refuse(f"{message} {old.advice}")
            continue
        new = {} if old.translate is None else old.translate(value)
        if clashes := [name for name in new if keys.get(name, new[name]) != new[name]]:
            _refuse(f"{message} It contradicts '{path}{clashes[0]}'. Keep only that.")
            continue
        keys.update(new)
        logger.warning(f"{message} {old.advice}")
