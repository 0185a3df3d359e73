"""Every wrap of AllenNLP by the plugin, each with its reason.

`python -m allennlp_compat` lists them. A run that uses none of the plugin's components trains as it
would without them. Only its folder is locked, its config and archive are written atomically, and a
signal reaches its workers.
"""

import argparse
import functools
import inspect
import json
import logging
import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, ContextManager, Iterator, Optional, Union

import torch
from allennlp.commands import evaluate, predict, train
from allennlp.commands.train import TrainModel
from allennlp.common import Params, Tqdm
from allennlp.common import logging as common_logging
from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.data import DataLoader, DatasetReader, Vocabulary
from allennlp.data.dataset_readers.dataset_reader import DistributedInfo
from allennlp.evaluation import SimpleEvaluator
from allennlp.models import Model, archival
from allennlp.nn.initializers import PretrainedModelInitializer
from allennlp.predictors import Predictor
from allennlp.training import GradientDescentTrainer
from allennlp.training import util as training_util
from allennlp.training.learning_rate_schedulers import SlantedTriangular

from allennlp_compat.patch import Original, around, replaced, wrapped
from allennlp_finetune import checking, console, overwriting, remote_code, run_config
from allennlp_finetune.atomic import atomically
from allennlp_finetune.defaults import Defaults
from allennlp_finetune.exporting import archiving
from allennlp_finetune.exporting.bundling import bundle_checkpoints
from allennlp_finetune.modeling import placement
from allennlp_finetune.modeling.base import TransformerModel
from allennlp_finetune.modeling.reloadable import OMITTED, fill_omitted
from allennlp_finetune.modeling.tasks.model import TaskModel
from allennlp_finetune.training import (
    allocator,
    checks,
    loaders,
    narration,
    preparation,
    run_folder,
    testing,
    tuning,
)
from allennlp_finetune.training.assembly import assemble, record_defaults
from allennlp_finetune.training.export import ExportTransformer
from allennlp_finetune.training.generation_metrics import GenerationMetrics
from allennlp_finetune.training.label_checks import check_labels
from allennlp_finetune.training.loop.divergence import NonFiniteError
from allennlp_finetune.training.loop.schedules import have_plateau_follow_score
from allennlp_finetune.training.loop.seeding import preserved_random_state, seed_everything
from allennlp_finetune.training.loop.signals import passed_on_to_workers
from allennlp_finetune.training.optimizer import is_wrapped
from allennlp_finetune.training.parallel import workers
from allennlp_finetune.training.trainer import FinetuneTrainer

logger = logging.getLogger(__name__)

WRAPS: list["Wrap"] = []


class Wrap:
    """As a decorator it wraps for good. A wrapper is given the original, then its arguments."""

    def __init__(self, owner: Union[type, ModuleType], name: str, reason: str) -> None:
        self._owner, self._name = owner, name
        self.target, self.reason = f"{owner.__name__.removeprefix('allennlp.')}.{name}", reason
        WRAPS.append(self)

    def __call__(self, wrapper: Original) -> Original:
        return around(self._owner, self._name)(wrapper)

    def by_name(self, wrapper: Original) -> Original:
        """For a wrapper that is given the arguments as one dict, however they were passed."""

        @functools.wraps(wrapper)
        def bind(original: Original, *args: object, **kwargs: object) -> object:
            return wrapper(original, inspect.signature(original).bind(*args, **kwargs).arguments)

        return self(bind)

    def replace(self, value: object) -> None:
        setattr(self._owner, self._name, value)

    def replaced_by(self, value: object) -> ContextManager[None]:
        return replaced(self._owner, self._name, value)

    def scoped(self, wrapper: Original) -> ContextManager[None]:
        return wrapped(self._owner, self._name, wrapper)


# Building a run


def _without_default_check(model: Model, keys: JsonDict) -> JsonDict:
    """The confidence check refuses ALBERT and BLOOM, whose design is not the user's to change."""
    is_ours = isinstance(model, TransformerModel)
    return {"run_confidence_checks": False, **keys} if is_ours else keys


@Wrap(
    GradientDescentTrainer,
    "from_partial_objects",
    "checks `no_grad`, and sets our models' defaults",
)
def _check_stock_keys(original: Original, cls: type, model: Model, *args: Any, **keys: Any) -> Any:
    if isinstance(model, TransformerModel):
        model.freeze_unsaved_weights()
    checks.check_no_grad(model, keys.get("no_grad"))
    if isinstance(model, TransformerModel) and len(args) < 6:  # else it is among `args`
        keys.setdefault("validation_metric", model.default_validation_metric)
    return original(cls, model, *args, **_without_default_check(model, keys))


@Wrap(GradientDescentTrainer, "__init__", "checks and connects our components in the stock trainer")
def _assemble_stock_trainer(
    original: Original, trainer: GradientDescentTrainer, model: Model, *args: Any, **keys: Any
) -> None:
    original(trainer, model, *args, **_without_default_check(model, keys))
    if isinstance(trainer, FinetuneTrainer):
        return  # it does so itself, once it is whole
    if run_config.uses_plugin(trainer) or is_wrapped(trainer.optimizer):
        have_plateau_follow_score(trainer._learning_rate_scheduler)
    if run_config.uses_plugin(trainer):
        assemble(trainer)
        checks.check_schedule_length(trainer)
    else:
        loaders.shuffle_whole_corpus(trainer.data_loader)


@Wrap(SlantedTriangular, "__init__", "refuses to take our optimizer's groups for layers").by_name
def _check_slanted(original: Original, keys: JsonDict) -> None:
    checks.check_slanted_triangular(keys["optimizer"], keys)
    original(**keys)


_saving_vocabulary = Wrap(
    Vocabulary, "save_to_files", "while `finetune` is built, keeps a checkpoint's vocabulary"
)


@Wrap(
    TrainModel,
    "from_partial_objects",
    "pins and checks the data, places the model, and has `finetune` validate on all the data",
).by_name
def _build_run(original: Original, keys: JsonDict) -> TrainModel:
    trainer_keys = keys["trainer"]._params.params
    is_finetune = run_config.is_finetune(trainer_keys)
    preparation.prepare_data(keys, is_finetune)
    with ExitStack() as stack:
        where = run_config.placement_of(trainer_keys, keys.get("ddp_accelerator"))
        stack.enter_context(placement.placed(placement.current() or where))
        if is_finetune:
            saver = run_folder.vocabulary_saver(keys["serialization_dir"])
            stack.enter_context(_saving_vocabulary.scoped(saver))
        run = original(**keys)
    if run_config.names_plugin(run) or "cache_frozen" in trainer_keys:
        preparation.refuse_unread_keys(keys, run.trainer)
    return run


@Wrap(TrainModel, "__init__", "stores the transformers' configs and tokenizers for the archive")
def _write_snapshot(original: Original, run: TrainModel, *args: Any, **kwargs: Any) -> None:
    original(run, *args, **kwargs)
    if isinstance(run.model, TransformerModel):
        run.batch_weight_key = run.batch_weight_key or "num_tokens"
        if run.trainer._primary:
            run.model.write_snapshot(run.serialization_dir)
    if isinstance(run.model, TaskModel) and run.evaluation_data_loader is not None:
        check_labels(run.model, run.trainer.data_loader, run.evaluation_data_loader)
    testing.check_test_data(run)
    if run_config.names_plugin(run) and run.trainer._primary:
        record_defaults(run.model, run.serialization_dir)
        archiving.forget_expected(Path(run.serialization_dir))
        bundle_checkpoints(run.model, Path(run.serialization_dir))


@Wrap(Model, "from_archive", "keeps the model's config, so that the next archive stands alone")
def _from_archive(
    original: Original, cls: type, archive_file: str, vocab: Optional[Vocabulary] = None
) -> Model:
    return archiving.open_to_go_on(archive_file, vocab)


@Wrap(PretrainedModelInitializer, "__call__", "takes partial weights, and no quantised ones")
def _initialize(
    original: Original,
    initializer: PretrainedModelInitializer,
    tensor: torch.Tensor,
    parameter_name: str,
    **keys: object,
) -> None:
    name = initializer.parameter_name_overrides.get(parameter_name, parameter_name)
    if f"{name.removesuffix('weight')}SCB" in initializer.weights:  # its values are bare integers
        raise ConfigurationError(f"The stored {name} is quantised. Copy it from a merged export.")
    if OMITTED in initializer.weights:
        fill_omitted(initializer.weights, "", {name: tensor}, "its pretrained model")
    original(initializer, tensor, parameter_name, **keys)


_building_reader = Wrap(DatasetReader, "__init__", "in `plan`, reads the first worker's share")


def readers_of_first_worker(worker_count: int) -> ContextManager[None]:
    def build(original: Original, reader: DatasetReader, *args: Any, **kwargs: Any) -> None:
        original(reader, *args, **kwargs)
        if worker_count > 1:
            reader._set_distributed_info(DistributedInfo(worker_count, 0))

    return _building_reader.scoped(build)


# Running it

_creating_folder = Wrap(
    training_util, "create_serialization_dir", "in `train`, locks it, and lets a run grow longer"
)
_writing_config = Wrap(Params, "to_file", "in `train`, writes config.json atomically")
_worker = Wrap(train, "_train_worker", "in `train`, gives each spawned worker the brief console")
_compressing = Wrap(archival, "tarfile", "in `train`, archives quickly, and shows progress")


def _write_config(original: Original, params: Params, params_file: str, **keys: Any) -> None:
    with atomically(params_file) as partial:  # --recover writes it again, and needs a whole one
        original(params, partial, **keys)


def _brief_worker(*args: Any, **kwargs: Any) -> Optional[Model]:
    """Pickled by this name, so a new process imports the plugin, and finds AllenNLP's worker."""
    with console.BriefConsole(), console.errors_as_messages(NonFiniteError, is_worker=True):
        return train._train_worker(*args, **kwargs)


@Wrap(train, "train_model_from_file", "prints a config that does not parse as a message").by_name
def _train_from_file(original: Original, keys: JsonDict) -> Optional[Model]:
    with console.errors_as_messages(RuntimeError, ValueError):
        params = Params.from_file(keys["parameter_filename"], keys.pop("overrides", ""))
        config_file = keys.pop("parameter_filename")
        if keys.get("force"):
            overwriting.check_spares_config(config_file, keys["serialization_dir"])
    return train.train_model(params=params, **keys)


@Wrap(train, "train_model", "sets up the console, and passes a signal on to the workers").by_name
def _train(original: Original, keys: JsonDict) -> Optional[Model]:
    config = keys["params"].params
    is_finetune = run_config.is_finetune(config.get("trainer"))
    reader = config.get("validation_dataset_reader") or config.get("dataset_reader")
    if config.get("distributed") and isinstance(reader, dict) and reader.get("allow_unseen_labels"):
        config.setdefault("datasets_for_vocab_creation", ["train"])  # as `_build_run` does for one
    with ExitStack() as stack:
        if is_finetune and run_config.is_brief(config):
            is_parent = config.get("distributed") is not None
            # The parent reads the data for the vocabulary, and the first worker reports on it.
            stack.enter_context(console.BriefConsole(("allennlp_finetune.data.",) * is_parent))
            stack.enter_context(console.errors_as_messages(NonFiniteError))
            if is_parent:
                stack.enter_context(_worker.replaced_by(_brief_worker))
        folder, recover = keys["serialization_dir"], keys.get("recover", False)
        overwriting.check_run(config, folder, recover, keys.get("force", False))
        if recover and is_finetune and not Defaults.of(folder).is_strict:
            run_folder.drop_idle_keys(keys["params"])
        create = run_folder.folder_creator(stack, keys.get("node_rank", 0), is_finetune)
        with _creating_folder.scoped(create), _writing_config.scoped(_write_config):
            with passed_on_to_workers():
                return original(**keys)


@Wrap(GradientDescentTrainer, "train", "with our speed-ups, tunes the allocator until it returns")
def _train_with_tuned_allocator(original: Original, trainer: GradientDescentTrainer) -> JsonDict:
    has_speedups = isinstance(trainer, FinetuneTrainer) and trainer._speedups
    with allocator.tuned_for(tuning.sped_up_transformers(trainer.model, has_speedups)):
        return original(trainer)


@Wrap(TrainModel, "run", "under fsdp, has every worker take part in the test")
def _run(original: Original, run: TrainModel) -> JsonDict:
    metrics = original(run)
    if isinstance(run.trainer, FinetuneTrainer) and run.trainer._parallel.is_sharded:
        seed_everything(run.trainer.progress.seed, "test")  # all must make the same batches
        if not run.trainer._primary:
            testing.accompany_test(run)
    return metrics


@Wrap(TrainModel, "finish", "notes what the archive must give, and tests on all the data")
def _test_on_all_data(original: Original, run: TrainModel, metrics: JsonDict) -> None:
    folder = Path(run.serialization_dir)
    if run_config.names_plugin(run) and (folder / "best.th").exists():
        is_sharded = isinstance(run.trainer, FinetuneTrainer) and run.trainer._parallel.is_sharded
        model = run.trainer._parallel.whole_model(folder / "best.th") if is_sharded else run.model
        with workers.outside_process_group():
            archiving.expect(model, folder, has_best_weights=is_sharded)
    if not run_config.uses_plugin(run.trainer):
        return original(run, metrics)
    testing.prepare_test(run)
    with workers.outside_process_group():  # its metrics would wait for the other workers
        original(run, metrics)
    narration.say_test_result(run.trainer, metrics)


@Wrap(train, "archive_model", "writes the archive atomically, and checks the result").by_name
def _archive_atomically(original: Original, keys: JsonDict) -> str:
    target = Path(keys["serialization_dir"], "model.tar.gz")
    archiver = archiving.Archiver(target.parent)
    with atomically(target) as partial:
        with _compressing.replaced_by(archiver):
            original(**keys, archive_path=partial)
        with preserved_random_state():
            opened = archiver.verify(partial)
    logger.info(f"The archive is {target}" + " (checked)." * (opened is not None))
    if opened is not None:
        folder = str(target.parent)
        exports = run_config.callbacks_of(opened.config.params, ExportTransformer, folder)
        with preserved_random_state():
            checking.check_result(opened, target.parent, next(exports, None))
    return str(target)


Wrap(archival, "Params", "leaves remote code to the person who opens an archive").replace(
    remote_code.ArchivedParams
)


# The console, and the commands that open an archive


@Wrap(common_logging, "prepare_global_logging", "keeps the brief console over new handlers").by_name
def _prepare_logging(original: Original, keys: JsonDict) -> None:
    original(**keys)
    console.follow_new_handlers(os.path.join(keys["serialization_dir"], "out.log"))


@Wrap(Tqdm, "tqdm", "under the brief console, shows a bar only for work that takes a while")
def _make_bar(original: Original, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{**console.bar_defaults(), **kwargs})


@contextmanager
def _console_for(config: JsonDict, *errors: type[Exception]) -> Iterator[bool]:
    """Brief for an archive of ours. Yields whether it is."""
    with ExitStack() as stack:
        is_brief = run_config.is_ours(config) and run_config.is_brief(config)
        if is_brief:
            stack.enter_context(console.BriefConsole())
            stack.enter_context(console.errors_as_messages(*errors))
        yield is_brief


_opening_archive = Wrap(evaluate, "load_archive", "in `evaluate`, has our models score every row")


def _load_for_whole_data(original: Original, *args: Any, **kwargs: Any) -> archival.Archive:
    archive = original(*args, **kwargs)
    config = archive.config.params
    if run_config.is_ours(config) and config.get("validation_data_loader") is None:
        config["data_loader"] = loaders.without_training_limits(config["data_loader"])
    return archive


_evaluating = Wrap(
    SimpleEvaluator, "__call__", "in `evaluate`, adds the run's `generation_metrics`"
)


def _with_generation_metrics(config: JsonDict) -> ContextManager[None]:
    callback = next(run_config.callbacks_of(config, GenerationMetrics), None)

    def run(
        original: Original,
        evaluator: SimpleEvaluator,
        model: Model,
        loader: DataLoader,
        *args: object,
        **keys: object,
    ) -> JsonDict:
        if callback is not None:
            callback.evaluate(model, loader)
        return original(evaluator, model, loader, *args, **keys)

    return _evaluating.scoped(run)


@Wrap(evaluate, "evaluate_from_archive", "gives our models the brief console").by_name
def _evaluate(original: Original, keys: JsonDict) -> JsonDict:
    config = run_config.archived(keys["archive_file"], keys.get("cmd_overrides", ""))
    if run_config.builds_our_model(config):
        keys["batch_weight_key"] = keys.get("batch_weight_key") or "num_tokens"
    with _console_for(config) as is_brief, _opening_archive.scoped(_load_for_whole_data):
        with _with_generation_metrics(config):
            metrics = original(**keys)
        if is_brief:
            logger.info(f"Metrics: {json.dumps(metrics, indent=2)}")
    return metrics


@Wrap(predict, "_get_predictor", "gives our models the brief console while they are opened")
def _open_predictor(original: Original, args: argparse.Namespace) -> Predictor:
    config = run_config.archived(args.archive_file, args.overrides)
    with _console_for(config):
        predictor = original(args)
    predictor._archived_config = config
    return predictor


@Wrap(predict._PredictManager, "run", "gives our models the brief console while they predict")
def _predict(original: Original, manager: predict._PredictManager) -> None:
    # A predictor refuses an input with a ValueError.
    with _console_for(getattr(manager._predictor, "_archived_config", {}), ValueError):
        if hasattr(manager._predictor, "check_input_file") and manager._dataset_reader is None:
            manager._predictor.check_input_file(manager._input_file)
        original(manager)
