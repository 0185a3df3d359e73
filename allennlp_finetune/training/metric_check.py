"""Finds out before training whether the model has the metric that validation is judged by."""

import copy
import logging
from contextlib import suppress
from typing import Optional

import torch
from allennlp.training import GradientDescentTrainer

from allennlp_finetune.console import LOG_ONLY
from allennlp_finetune.modeling.model import TransformerLanguageModel
from allennlp_finetune.registration import require_choice
from allennlp_finetune.training.loop.seeding import preserved_random_state
from allennlp_finetune.training.parallel import workers

logger = logging.getLogger(__name__)


def _metric_names(trainer: GradientDescentTrainer, wanted: set[str]) -> Optional[set[str]]:
    """Some metrics appear only once a batch, or a certain label, has been seen.

    So this validates for as long as it takes the wanted ones to appear. None if that fails.
    """
    model, names = trainer.model, {"loss"}
    if model.get_regularization_penalty() is not None:
        names.add("reg_loss")
    with suppress(Exception):  # AllenNLP's F-measures raise until they have been called
        names.update(model.get_metrics(reset=False))
    if wanted <= names or type(model) is TransformerLanguageModel:
        return names
    try:
        try:
            # A copy, since a loader with `batches_per_epoch` remembers where it left off.
            for number, batch in enumerate(copy.copy(trainer._validation_data_loader)):
                model(**batch)
                # Some are computed only on a reset.
                names.update(model.get_metrics(reset=number == 0))
                if wanted <= names:
                    break
        finally:
            with suppress(Exception):
                names.update(model.get_metrics(reset=True))
    except Exception:
        # A trainer of the user's own may feed the model in another way.
        logger.info("'validation_metric' could not be checked.", exc_info=True, extra=LOG_ONLY)
        return None
    return names


def check_validation_metric(trainer: GradientDescentTrainer) -> None:
    wanted = [name for _, name in trainer._metric_tracker.tracked_metrics]
    if trainer._validation_data_loader is None or wanted == ["loss"]:
        return
    modes = {module: module.training for module in trainer.model.modules()}
    trainer.model.eval()
    with torch.no_grad(), preserved_random_state(), workers.outside_process_group():
        names = _metric_names(trainer, set(wanted))
    for module, is_training in modes.items():
        module.training = is_training
    found = workers.gather(names)
    if None not in found:
        known = sorted({name for names in found for name in names or ()})
        for name in wanted:
            require_choice("validation_metric", name, known)
