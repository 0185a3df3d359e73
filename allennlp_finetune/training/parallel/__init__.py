"""What differs between training in one process and in several."""

from allennlp.training import GradientDescentTrainer

from allennlp_finetune.training.parallel.base import Parallel
from allennlp_finetune.training.parallel.ddp import DistributedData
from allennlp_finetune.training.parallel.fsdp import FullySharded
from allennlp_finetune.training.parallel.single import SingleProcess


def parallel_of(trainer: GradientDescentTrainer) -> Parallel:
    wrapped = trainer._ddp_wrapped_model
    if wrapped is None:
        return SingleProcess(trainer.model)
    if isinstance(wrapped, FullySharded):
        return wrapped
    return DistributedData(trainer.model, wrapped, trainer._primary)


def follow_trainable_set(trainer: GradientDescentTrainer) -> None:
    """Call this after changing any weight's `requires_grad`, under either trainer."""
    parallel_of(trainer).follow_trainable_set()
