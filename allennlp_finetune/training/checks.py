"""Refuses combinations of components that would each be right alone and wrong together."""

import logging
import re
from typing import TYPE_CHECKING, Optional

import torch
from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.data import DataLoader, DatasetReader
from allennlp.training import Checkpointer, GradientDescentTrainer
from allennlp.training.learning_rate_schedulers import (
    CombinedLearningRateScheduler,
    CosineWithRestarts,
    NoamLR,
    PolynomialDecay,
    SlantedTriangular,
)

from allennlp_finetune.defaults import Defaults
from allennlp_finetune.inference.text_scores import LIBRARIES
from allennlp_finetune.modeling.base import TransformerModel
from allennlp_finetune.modeling.heads import HEADS
from allennlp_finetune.modeling.tasks.model import TaskModel
from allennlp_finetune.registration import require_choice
from allennlp_finetune.training.device_checks import check_devices
from allennlp_finetune.training.label_checks import check_labels
from allennlp_finetune.training.length import run_length
from allennlp_finetune.training.loaders import count_batches, has_unrepeatable_order
from allennlp_finetune.training.loop.schedules import plateau_in
from allennlp_finetune.training.loop.validation import metrics_of_callbacks
from allennlp_finetune.training.optimizer import group_plans, inner_optimizers
from allennlp_finetune.training.parallel.fsdp import FullySharded
from allennlp_finetune.training.scheduler import CosineAnnealing
from allennlp_finetune.training.unfreeze import GradualUnfreeze

if TYPE_CHECKING:
    from allennlp_finetune.training.trainer import FinetuneTrainer

logger = logging.getLogger(__name__)


def check_slanted_triangular(optimizer: torch.optim.Optimizer, options: JsonDict) -> None:
    """Before that scheduler is built, since it takes each of the optimizer's groups for a layer."""
    replacements = {
        "gradual_unfreezing": "use the callback 'gradual_unfreeze'",
        "discriminative_fine_tuning": "set the optimizer's 'layer_decay' to your 'decay_factor'",
    }
    for key, replacement in replacements.items():
        if options.get(key) and group_plans(optimizer):
            raise ConfigurationError(
                f"slanted_triangular has {key}: true, which takes each optimizer group for a "
                "layer, and the groups of the 'transformer' optimizer are not. Remove that key, "
                f"and {replacement}."
            )


def _check_scheduler(trainer: GradientDescentTrainer, unfreezes: bool, defaults: Defaults) -> None:
    scheduler, plans = trainer._learning_rate_scheduler, group_plans(trainer.optimizer)
    if isinstance(scheduler, CombinedLearningRateScheduler):
        scheduler = scheduler.current_scheduler
    if unfreezes and isinstance(scheduler, SlantedTriangular) and scheduler.gradual_unfreezing:
        raise ConfigurationError(
            "slanted_triangular has gradual_unfreezing: true, and would overwrite what the "
            "callback 'gradual_unfreeze' freezes. Remove that key, or the callback."
        )
    rates = {g.options["lr"] for plan in plans for g in plan.groups if "lr" in g.options}
    if isinstance(scheduler, NoamLR) and len(rates) > 1:
        raise ConfigurationError(
            "The scheduler 'noam' gives every group one rate, which would undo the optimizer's "
            "rates by part. Use 'cosine_annealing' with 'warmup_steps', or give all parts one rate."
        )
    for kind, key in ((CosineWithRestarts, "eta_min"), (PolynomialDecay, "end_learning_rate")):
        if isinstance(scheduler, kind) and rates and getattr(scheduler, key) > min(rates):
            raise ConfigurationError(
                f"The scheduler's '{key}' is {getattr(scheduler, key)}, above the lowest part's "
                f"rate of {min(rates):.3g}, which would rise to it. Lower it, or use "
                "'cosine_annealing', whose 'final_lr' keeps the ratios."
            )
    is_multi = inner_optimizers(trainer.optimizer) != [trainer.optimizer]
    if is_multi and scheduler is not None and not isinstance(scheduler, CosineAnnealing):
        defaults.refuse(
            ConfigurationError(
                "AllenNLP's schedulers do not reach the optimizers inside 'multi', so their rates "
                "would stay constant. Use 'cosine_annealing', or remove 'learning_rate_scheduler'."
            )
        )


def _check_reader(model: TransformerModel, reader: DatasetReader) -> None:
    if not hasattr(reader, "count_instances"):
        return
    if reader.objective != model.objective:
        heads = HEADS[reader.objective], HEADS[model.objective]
        if heads[0].noun != heads[1].noun:
            raise ConfigurationError(
                f"The reader is for a {heads[0].noun}, and the model is a {heads[1].noun}. Give "
                "both the same 'type'."
            )
        raise ConfigurationError(
            f"The reader's 'objective' is '{reader.objective}' and the model's is "
            f"'{model.objective}'. Give both the same 'model_name' and 'objective'."
        )
    if reader.tokenizer.get_vocab() != model.tokenizer.get_vocab():
        raise ConfigurationError(
            f"The reader's tokenizer ({len(reader.tokenizer):,} tokens) is not the model's "
            f"({len(model.tokenizer):,}). Give both the same 'model_name', 'tokenizer_name' and "
            "'added_tokens'."
        )
    model.check_length(reader.max_length)
    model.check_length(getattr(reader, "max_target_length", None) or 0, "max_target_length")


def _check_our_model(
    trainer: GradientDescentTrainer, loaders: list[DataLoader], defaults: Defaults
) -> None:
    for loader in loaders:
        _check_reader(trainer.model, getattr(loader, "reader", None))
    added = metrics_of_callbacks(trainer)
    signs = {"loss": -1, **trainer.model.metric_signs, **dict.fromkeys(added, 1)}
    for sign, name in trainer._metric_tracker.tracked_metrics:
        if type(trainer.model).__module__.startswith("allennlp_finetune."):  # no subclass
            if name in LIBRARIES and name not in signs:
                raise ConfigurationError(
                    f"'validation_metric' is '{name}', which nothing measures. List it in the "
                    "'metrics' of the callback 'generation_metrics'."
                )
            require_choice("validation_metric", name, signs)
        if sign * signs.get(name, sign) < 0:
            given, right, side = ("+", "-", "lower") if sign > 0 else ("-", "+", "higher")
            problem = f"'validation_metric' is '{given}{name}', but must be '{right}{name}'"
            defaults.refuse(ConfigurationError(f"{problem}, as {side} is better."))
    if isinstance(trainer.model, TaskModel):
        check_labels(trainer.model, *loaders)


def check_run(trainer: GradientDescentTrainer, defaults: Defaults) -> None:
    unfreezers = sum(isinstance(callback, GradualUnfreeze) for callback in trainer._callbacks)
    if unfreezers > 1:
        raise ConfigurationError("'callbacks' has 'gradual_unfreeze' twice. Join the schedules.")
    _check_scheduler(trainer, unfreezers > 0, defaults)
    check_devices(trainer)
    loaders = {"train": trainer.data_loader, "validation": trainer._validation_data_loader}
    for name, loader in loaders.items():
        if loader is not None and count_batches(loader) == 0:
            raise ConfigurationError(
                f"'{name}_data_path' gives no batch. Check that the file has data, and that "
                "'drop_last' or 'max_instances' does not leave all of it out."
            )
    if isinstance(trainer.model, TransformerModel):
        _check_our_model(trainer, list(loaders.values()), defaults)


def check_no_grad(model: torch.nn.Module, no_grad: Optional[list[str]]) -> None:
    """Before the optimizer is built, which would only say that its list is empty."""
    trainable = [name for name, weight in model.named_parameters() if weight.requires_grad]
    if no_grad and all(any(re.search(regex, name) for regex in no_grad) for name in trainable):
        raise ConfigurationError(
            f"'no_grad' is {no_grad}, which freezes every weight that could train. Narrow it. "
            "To archive a model without training it, use the trainer 'no_op'."
        )


def check_finetune_setup(trainer: "FinetuneTrainer", validate_first: bool) -> None:
    needs_validation = {
        "'validate_first' is true": validate_first,
        "'validate_every_steps' is set": trainer._run_length.validate_every_steps,
        "The scheduler is 'reduce_on_plateau'": plateau_in(trainer._learning_rate_scheduler),
    }
    for cause, holds in needs_validation.items():
        if holds and trainer._validation_data_loader is None:
            raise ConfigurationError(f"{cause}; also set 'validation_data_path'.")
    wrapped = trainer._ddp_wrapped_model
    if wrapped is not None and wrapped.is_sharded and not isinstance(wrapped, FullySharded):
        raise ConfigurationError(
            "The finetune trainer shards with torch's own FSDP. Set the 'ddp_accelerator' to "
            "{type: 'fsdp'}, or use the trainer 'gradient_descent' for this one."
        )
    if type(trainer._checkpointer) not in (Checkpointer, type(None)):
        if trainer._distributed:
            raise ConfigurationError(
                "The distributed finetune trainer needs all workers to save at the same "
                "step. Remove the checkpointer's 'type'."
            )
        logger.warning("A checkpointer of another type is in use; its writes may not be atomic.")
    if has_unrepeatable_order(trainer.data_loader):
        logger.warning(
            "With 'num_workers', the order of the data differs from run to run, so neither a "
            "repeat nor --recover is exact. Remove the key if you need them to be."
        )


def check_schedule_length(trainer: GradientDescentTrainer) -> None:
    scheduler, steps = trainer._learning_rate_scheduler, run_length(trainer).steps
    if isinstance(scheduler, CosineAnnealing):
        span, floor, keys = scheduler.t_max, scheduler.floor, "'t_max'"
    elif isinstance(scheduler, PolynomialDecay):
        span, floor = scheduler.total_steps, scheduler.end_learning_rate
        keys = "'num_epochs' and 'num_steps_per_epoch'"
    else:
        return
    if span and steps and span < steps and not floor:
        Defaults.of(trainer._serialization_dir).refuse(
            ConfigurationError(
                f"The schedule reaches a rate of 0 at step {span:,} of {steps:,}, so later steps "
                f"would train nothing. Leave {keys} out of the scheduler, and it spans the run; "
                "or raise that, or end the run there with 'max_steps'."
            )
        )
