"""The few places where the host offers no hook and the plugin wraps one of its functions.

A run that uses none of the plugin's components trains as it would without them; only its config
and archive are written atomically, and a signal reaches its workers.
"""

import functools
import logging
import tarfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from allennlp.commands import train
from allennlp.common import Params
from allennlp.common.util import is_distributed
from allennlp.models import archival
from allennlp.training import GradientDescentTrainer
from allennlp.training.callbacks import ConfidenceChecksCallback
from allennlp.training.learning_rate_schedulers import SlantedTriangular

from allennlp_compat.patch import around, replaced
from allennlp_finetune.atomic import atomically
from allennlp_finetune.modeling.model import TransformerLanguageModel
from allennlp_finetune.training.attachment import AttachedCallback
from allennlp_finetune.training.checks import check_run, check_slanted_triangular
from allennlp_finetune.training.loaders import shuffle_whole_corpus, undo_sharding
from allennlp_finetune.training.loop.signals import passed_on_to_workers
from allennlp_finetune.training.optimizer import group_plans
from allennlp_finetune.training.parallel import workers
from allennlp_finetune.training.scheduler import CosineAnnealing
from allennlp_finetune.training.trainer import FinetuneTrainer

logger = logging.getLogger(__name__)


def _uses_plugin(trainer: Any) -> bool:
    if not isinstance(trainer, GradientDescentTrainer):
        return False
    pieces = [trainer, trainer.model, trainer._learning_rate_scheduler, *trainer._callbacks]
    ours = (FinetuneTrainer, TransformerLanguageModel, CosineAnnealing, AttachedCallback)
    return bool(group_plans(trainer.optimizer)) or any(isinstance(one, ours) for one in pieces)


def _finish_assembly(trainer: Any) -> None:
    """Check and connect the components, now that all exist. This runs under --dry-run too."""
    shuffle_whole_corpus(trainer.data_loader)
    if not _uses_plugin(trainer):
        return
    check_run(trainer)
    template = getattr(getattr(trainer.data_loader, "reader", None), "chat_template", None)
    if template is not None and isinstance(trainer.model, TransformerLanguageModel):
        trainer.model.tokenizer.chat_template = template  # exports must carry what was learned
    for component in (trainer._learning_rate_scheduler, *trainer._callbacks):
        if isinstance(component, (CosineAnnealing, AttachedCallback)):
            component.attach(trainer)
    workers.follow_trainable_set(trainer)
    workers.agree_on_schedule(trainer._learning_rate_scheduler)
    if isinstance(trainer.model, TransformerLanguageModel):
        # That check refuses ALBERT and BLOOM, whose design is not the user's to change.
        callbacks = trainer._callbacks
        callbacks[:] = [c for c in callbacks if not isinstance(c, ConfidenceChecksCallback)]


@around(GradientDescentTrainer, "__init__")
def _build_stock_trainer(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    if not isinstance(trainer, FinetuneTrainer):
        _finish_assembly(trainer)


@around(FinetuneTrainer, "__init__")
def _build_finetune_trainer(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    _finish_assembly(trainer)


@around(SlantedTriangular, "__init__")
def _build_slanted(original: Any, scheduler: Any, optimizer: Any, *args: Any, **keys: Any) -> None:
    check_slanted_triangular(optimizer, keys)
    original(scheduler, optimizer, *args, **keys)


@around(train.TrainModel, "__init__")
def _prepare_run(original: Any, run: Any, *args: Any, **kwargs: Any) -> None:
    original(run, *args, **kwargs)
    if isinstance(run.model, TransformerLanguageModel):
        run.batch_weight_key = run.batch_weight_key or "num_tokens"
        if run.trainer._primary:
            run.model.write_snapshot(run.serialization_dir)


@around(train.TrainModel, "finish")
def _test_on_all_data(original: Any, run: Any, metrics: dict[str, Any]) -> None:
    """The host tests on the primary alone, with that worker's shard and collective metrics."""
    if not (is_distributed() and _uses_plugin(run.trainer)):
        return original(run, metrics)
    loader = run.evaluation_data_loader
    if loader is not None and run.evaluate_on_test and not undo_sharding(loader):
        logger.warning(
            "This kind of data loader holds one worker's share of the test data, so testing is "
            "left out. Use `allennlp evaluate` on the archive."
        )
        run.evaluate_on_test = False
    with workers.alone():
        return original(run, metrics)


@around(train, "archive_model")
def _archive_atomically(original: Any, serialization_dir: Any, **options: Any) -> str:
    target = Path(serialization_dir, "model.tar.gz")
    # gzip's top level takes many minutes on weights that were once half precision, for little.
    quick = SimpleNamespace(open=functools.partial(tarfile.open, compresslevel=1))
    with atomically(target) as partial, replaced(archival, "tarfile", quick):
        original(serialization_dir, archive_path=partial, **options)
    logger.info(f"The archive is {target}")
    return str(target)


@around(train, "train_model")
def _train_losing_nothing(original: Any, *args: Any, **kwargs: Any) -> Any:
    to_file = Params.to_file

    def to_file_atomically(params: Params, params_file: Any, *rest: Any, **named: Any) -> None:
        # --recover writes config.json again, and cannot start without a whole one.
        with atomically(params_file) as partial:
            to_file(params, partial, *rest, **named)

    with replaced(Params, "to_file", to_file_atomically), passed_on_to_workers():
        return original(*args, **kwargs)
