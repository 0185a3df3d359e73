"""Checks and connects the components, once the trainer has them all. --dry-run gets this far."""

import dataclasses

from allennlp.models import Model
from allennlp.training import GradientDescentTrainer

from allennlp_finetune.defaults import Defaults, Folder
from allennlp_finetune.modeling.base import TransformerModel
from allennlp_finetune.training.attachment import AttachedCallback
from allennlp_finetune.training.checks import check_run
from allennlp_finetune.training.data_checks import separate_loaders
from allennlp_finetune.training.from_data import take_settings
from allennlp_finetune.training.half_precision import keep_small_updates
from allennlp_finetune.training.loaders import pin_data, shuffle_whole_corpus
from allennlp_finetune.training.loop.schedules import agree_on_schedule
from allennlp_finetune.training.metric_check import check_validation_metric
from allennlp_finetune.training.parallel import follow_trainable_set
from allennlp_finetune.training.scheduler import CosineAnnealing


def record_defaults(model: Model, folder: Folder) -> None:
    """Before the run has any weights, by which an older run is known."""
    defaults = Defaults.of(folder)
    if isinstance(model, TransformerModel):  # one out of an archive keeps the adapters that it has
        own = model.defaults.trains_added_tokens
        defaults = dataclasses.replace(defaults, trains_added_tokens=own)
    defaults.write(folder)


def assemble(trainer: GradientDescentTrainer) -> None:
    loaders, folder = (
        (trainer.data_loader, trainer._validation_data_loader),
        trainer._serialization_dir,
    )
    defaults = Defaults.of(folder)
    pin_data(*loaders)
    separate_loaders(*loaders, defaults)
    shuffle_whole_corpus(trainer.data_loader)
    check_run(trainer, defaults)
    check_validation_metric(trainer)
    take_settings(trainer.model, *loaders, defaults)
    for component in (trainer._learning_rate_scheduler, *trainer._callbacks):
        if isinstance(component, (CosineAnnealing, AttachedCallback)):
            component.attach(trainer)
    keep_small_updates(trainer.optimizer)
    follow_trainable_set(trainer)
    agree_on_schedule(trainer._learning_rate_scheduler)
    if trainer._primary and folder:
        record_defaults(trainer.model, folder)
