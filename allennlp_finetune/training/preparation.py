"""What happens to the keys of a whole config, around AllenNLP's building of the run."""

import inspect

from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.training import GradientDescentTrainer, Trainer

from allennlp_compat import old_keys
from allennlp_finetune.data.cached_reader import CachedReader
from allennlp_finetune.data.split_reader import SplitReader
from allennlp_finetune.defaults import Defaults
from allennlp_finetune.registration import suggestion
from allennlp_finetune.training import loaders
from allennlp_finetune.training.data_checks import Source, check_split_is_used, separate
from allennlp_finetune.training.trainer import FinetuneTrainer


def prepare_data(keys: JsonDict, is_finetune: bool) -> None:
    """`keys` are the arguments of `TrainModel.from_partial_objects`, and are changed in place."""
    defaults, reader = Defaults.of(keys["serialization_dir"]), keys["dataset_reader"]
    validation_reader = keys.get("validation_dataset_reader") or reader
    loaders.pin_data(reader, validation_reader)
    train = Source("train_data_path", reader, keys["train_data_path"])
    scored = [
        Source(key, validation_reader, keys[key])
        for key in ("validation_data_path", "test_data_path")
        if keys.get(key) is not None
    ]
    check_split_is_used([train, *scored], defaults)
    separate(train, scored, defaults)
    if getattr(validation_reader, "allow_unseen_labels", False):
        # The head gets no output for a label that training lacks.
        keys["datasets_for_vocab_creation"] = keys.get("datasets_for_vocab_creation") or ["train"]
    is_ours = is_finetune or isinstance(train.innermost().reader, (CachedReader, SplitReader))
    if keys.get("validation_data_loader") is None and (
        is_finetune or is_ours and defaults.shuffles
    ):
        keys["validation_data_loader"] = loaders.whole_data_loader(keys["data_loader"])
    if is_ours and defaults.shuffles:
        keys["data_loader"] = loaders.shuffled_by_default(keys["data_loader"])


def refuse_unread_keys(keys: JsonDict, trainer: Trainer) -> None:
    """AllenNLP takes these without a word, and does nothing with them."""
    defaults = Defaults.of(keys["serialization_dir"])
    if keys.get("evaluate_on_test") and keys.get("test_data_path") is None:
        problem = "'evaluate_on_test' is true, but there is no 'test_data_path'."
        defaults.refuse(ConfigurationError(f"{problem} Add that, or remove the key."))
    if type(trainer) is not GradientDescentTrainer:
        return
    builders = GradientDescentTrainer.from_partial_objects, GradientDescentTrainer.__init__
    known = {"type", *old_keys.old_keys_of(GradientDescentTrainer)}.union(
        *(inspect.signature(one).parameters for one in builders)
    )
    ours = inspect.signature(FinetuneTrainer.from_partial_objects).parameters
    for key, value in keys["trainer"]._params.params.items():
        if key not in known:
            fix = "Set its 'type' to \"finetune\"" if key in ours else "Correct it"
            defaults.refuse(
                ConfigurationError(
                    f"The trainer 'gradient_descent' has no key '{key}' (set to {value!r})."
                    f"{'' if key in ours else suggestion(key, known)} {fix}, or remove the key."
                )
            )
