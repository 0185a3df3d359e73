"""What the trainer needs to know about a data loader, lazy ones included."""

import logging
import math
from typing import Any, Optional

from allennlp.data.data_loaders import MultiProcessDataLoader
from allennlp.data.samplers import BucketBatchSampler

from allennlp_finetune.training.parallel import workers

logger = logging.getLogger(__name__)


def is_lazy(loader: Any) -> bool:
    return getattr(loader, "max_instances_in_memory", None) is not None


def count_batches(loader: Any) -> Optional[int]:
    """Batches in an epoch of this process, if that is known without a pass over the data."""
    try:
        return len(loader)
    except TypeError:
        pass
    if not isinstance(loader, MultiProcessDataLoader):
        return None
    sampler = loader.batch_sampler
    if not hasattr(loader.reader, "count_instances") or (
        sampler is not None and type(sampler) is not BucketBatchSampler
    ):
        return None
    batcher = sampler or loader
    whole = math.floor if batcher.drop_last else math.ceil
    instances = range(loader.reader.count_instances(loader.data_path))
    batches = 0
    # Each loader process batches its own share, and a sampler each memory-load of that.
    for worker in range(max(1, loader.num_workers)):
        share = len(instances[worker :: max(1, loader.num_workers)])
        load = loader.max_instances_in_memory if sampler else share + 1
        full_loads, rest = divmod(share, load)
        batches += full_loads * whole(load / batcher.batch_size) + whole(rest / batcher.batch_size)
    return batches


def known_steps_per_epoch(trainer: Any) -> Optional[int]:
    """Every worker must call this. The stock trainer ends an epoch with its shortest shard."""
    counts = workers.gather(count_batches(trainer.data_loader))
    if None in counts:
        return None
    return math.ceil(min(count or 0 for count in counts) / trainer._num_gradient_accumulation_steps)


def steps_per_epoch(trainer: Any) -> int:
    """As `known_steps_per_epoch`, but reads the data once if the loader cannot tell."""
    steps = known_steps_per_epoch(trainer)
    if steps is None:
        logger.info("Reading the training data once, to count its batches.")
        batches = min(workers.gather(sum(1 for _ in trainer.data_loader)))
        steps = math.ceil(batches / trainer._num_gradient_accumulation_steps)
    return steps


def shuffle_whole_corpus(loader: Any) -> None:
    """A lazy loader mixes only the instances that it holds; have the reader mix the rest."""
    if is_lazy(loader) and hasattr(loader.reader, "shuffles_rows"):
        sampler = loader.batch_sampler
        if loader.shuffle or (sampler is not None and getattr(sampler, "shuffle", True)):
            loader.reader.shuffles_rows = True


def has_unrepeatable_order(loader: Any) -> bool:
    """Loader processes deliver in order of arrival, and shuffle with seeds of their own."""
    return getattr(loader, "num_workers", 0) > (0 if is_lazy(loader) else 1)


def undo_sharding(loader: Any) -> bool:
    """Make a loader that was built for one worker's share read everything. False if it cannot."""
    if not isinstance(loader, MultiProcessDataLoader):
        return False
    loader.reader._set_distributed_info(None)
    loader._instances = None
    return True
