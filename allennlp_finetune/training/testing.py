"""The test after training, on all of the test data."""

import logging

from allennlp.commands.train import TrainModel
from allennlp.common.util import is_distributed
from allennlp.training import util as training_util

from allennlp_finetune.training import loaders
from allennlp_finetune.training.generation_metrics import GenerationMetrics
from allennlp_finetune.training.parallel import workers

logger = logging.getLogger(__name__)


def _generation_metrics(run: TrainModel) -> list[GenerationMetrics]:
    callbacks = getattr(run.trainer, "_callbacks", ())
    return [callback for callback in callbacks if isinstance(callback, GenerationMetrics)]


def _has_test(run: TrainModel) -> bool:
    return run.evaluation_data_loader is not None and run.evaluate_on_test


def check_test_data(run: TrainModel) -> None:
    """Before training, since a test file may have no prompts."""
    for callback in _generation_metrics(run) if _has_test(run) else ():
        callback.read(run.model, run.evaluation_data_loader)


def prepare_test(run: TrainModel) -> None:
    """AllenNLP tests on the primary alone, with that worker's share of the data."""
    loader = run.evaluation_data_loader
    if _has_test(run) and is_distributed() and not loaders.undo_sharding(loader):
        logger.warning(
            "This kind of data loader holds one worker's share of the test data, so testing is "
            "left out. Use `allennlp evaluate` on the archive."
        )
        run.evaluate_on_test = False
    for callback in _generation_metrics(run) if _has_test(run) else ():
        with workers.outside_process_group():
            callback.evaluate(run.model, loader)


def accompany_test(run: TrainModel) -> None:
    """A sharded model runs only if all workers run it, so the others do as the primary does."""
    prepare_test(run)
    if _has_test(run):
        with workers.outside_process_group():
            keys = {
                "cuda_device": run.trainer.cuda_device,
                "batch_weight_key": run.batch_weight_key,
            }
            training_util.evaluate(run.model, run.evaluation_data_loader, **keys)
