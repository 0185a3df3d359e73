"""Finds out before training whether the model has the metric that validation is judged by."""

import copy
import logging
from contextlib import suppress
from typing import Optional

import torch
from allennlp.data import DataLoader
from allennlp.models import Model
from allennlp.training import GradientDescentTrainer

from allennlp_finetune.console import LOG_ONLY
from allennlp_finetune.registration import require_choice
from allennlp_finetune.training.loop.seeding import preserved_random_state
from allennlp_finetune.training.loop.validation import metrics_of_callbacks, watched_metrics
from allennlp_finetune.training.parallel import workers

logger = logging.getLogger(__name__)


def _stand_in(model: Model) -> Model:
    """A copy that shares the weights, since a model may carry state from one batch to the next."""
    tokenizers = (getattr(module, "tokenizer", None) for module in model.modules())
    shared = [model.vocab, *model.parameters(), *tokenizers]
    return copy.deepcopy(model, {id(value): value for value in shared}).eval()


def _names_in_validation(model: Model, loader: DataLoader, wanted: set[str]) -> set[str]:
    """Some metrics appear only once a batch, or a certain label, has been seen.

    So this validates for as long as it takes the wanted ones to appear.
    """
    names: set[str] = set()
    # A copy, since a loader with `batches_per_epoch` remembers where it left off.
    for number, batch in enumerate(copy.copy(loader)):
        model(**batch)
        names.update(model.get_metrics(reset=number == 0))  # some are computed only on a reset
        if wanted <= names:
            return names
    with suppress(Exception):  # there may have been no batch since that reset
        names.update(model.get_metrics(reset=True))
    return names


def _validates_as_usual(trainer: GradientDescentTrainer) -> bool:
    methods = (trainer.batch_outputs, trainer._validation_loss)
    return all(m.__module__.startswith(("allennlp.", "allennlp_finetune.")) for m in methods)


def _metric_names(trainer: GradientDescentTrainer, wanted: set[str]) -> Optional[set[str]]:
    """None where they cannot be known before the first validation."""
    model, names = trainer.model, {"loss", *metrics_of_callbacks(trainer)}
    if model.get_regularization_penalty() is not None:
        names.add("reg_loss")
    with suppress(Exception):  # AllenNLP's F-measures raise until they have been called
        names.update(model.get_metrics(reset=False))
    if wanted <= names or type(model).__module__.startswith("allennlp_finetune."):
        return names
    if not _validates_as_usual(trainer):
        return None
    try:
        loader = trainer._validation_data_loader
        return names | _names_in_validation(_stand_in(model), loader, wanted - names)
    except Exception:
        # A callback may have yet to prepare the model. A real fault comes again in validation.
        logger.info("'validation_metric' could not be checked.", exc_info=True, extra=LOG_ONLY)
        return None


def check_validation_metric(trainer: GradientDescentTrainer) -> None:
    wanted = watched_metrics(trainer)
    if trainer._validation_data_loader is None or wanted == ["loss"]:
        return
    with torch.no_grad(), preserved_random_state(), workers.outside_process_group():
        names = _metric_names(trainer, set(wanted))
    found = workers.gather(names)
    if None not in found:
        known = sorted({name for names in found for name in names or ()})
        for name in wanted:
            require_choice("validation_metric", name, known)
