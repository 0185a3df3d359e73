"""Finds out what can be cached in a run: which blocks, for which rows, and whether it is sound."""

import dataclasses
import functools
import itertools
import math
from contextlib import contextmanager, suppress
from typing import Collection, Iterator, Mapping, Optional, Sequence

import torch
from allennlp.data import DataLoader, Instance, TensorDict
from allennlp.data.data_loaders.data_collator import allennlp_collate
from allennlp.nn.util import move_to_device
from allennlp.training import GradientDescentTrainer
from torch import Tensor, nn

from allennlp_compat.patch import replaced
from allennlp_finetune.copies import tensors_in
from allennlp_finetune.modeling.model import TransformerLanguageModel
from allennlp_finetune.modeling.probes import agree
from allennlp_finetune.planning.anatomy import Anatomy
from allennlp_finetune.planning.structure import find_anatomy, find_transformers
from allennlp_finetune.shards import is_sharded
from allennlp_finetune.training.freezing.bottom import Bottom, EnoughComputed
from allennlp_finetune.training.freezing.rows import Call, Row, call_of, in_order, rows_of
from allennlp_finetune.training.length import RunLength, counted_run_length
from allennlp_finetune.training.loaders import has_random_length
from allennlp_finetune.training.loop.metric_state import metrics_kept
from allennlp_finetune.training.loop.seeding import preserved_random_state, seed_everything
from allennlp_finetune.training.parallel import workers
from allennlp_finetune.training.unfreeze import GradualUnfreeze

_PROBED_INSTANCES = 4
_READ_AT_ONCE = 64


class CannotCache(Exception):
    """The message is the reason, and follows "because"."""


@dataclasses.dataclass(frozen=True)
class Survey:
    anatomy: Anatomy
    bottom: Bottom
    #: Each boundary that the run will use, from the highest, and for how many steps.
    steps_at: dict[int, int]
    steps_per_pass: int
    #: Those that fit in the limit, `in_order`.
    rows: list[Row]
    has_all_rows: bool
    #: One token's hidden state at each boundary.
    samples: dict[int, Tensor]

    def size_at(self, boundary: int) -> int:
        return self.samples[boundary].nbytes * sum(row.length for row in self.rows)

    def kept_together(self, boundary: int, limit: float) -> list[int]:
        """It, and those of the next stages that fit beside it. One pass gives them all."""
        later = [one for one in self.steps_at if one <= boundary]
        sizes = itertools.accumulate(map(self.size_at, later))
        return [one for one, size in zip(later, sizes) if size <= limit or one == boundary]


def frozen_blocks(anatomy: Anatomy, trained: Collection[str]) -> int:
    """How many blocks lie below every trained weight."""
    parts = {part.name for part in anatomy.parts if any(n in trained for n in part.parameters)}
    bottom = itertools.takewhile(lambda part: part not in parts, anatomy.block_paths.values())
    return 0 if "embeddings" in parts else len(list(bottom))


def _steps_per_pass(trainer: GradientDescentTrainer, length: RunLength) -> int:
    """An epoch may be a part of a pass over the data, or of an unknown length."""
    loader = trainer.data_loader
    if length.steps_per_epoch and not getattr(loader, "batches_per_epoch", None):
        return length.steps_per_epoch // length.passes
    sampler = getattr(loader, "batch_sampler", None)
    size = getattr(loader, "batch_size", None) or (sampler and sampler.get_batch_size())
    with preserved_random_state():
        if size and not has_random_length(loader):
            batches = math.ceil(sum(1 for _ in loader.iter_instances()) / size)
        elif sampler is not None:
            batches = sampler.get_num_batches(list(loader.iter_instances()))
        else:
            return length.steps_per_epoch or 1
    return max(1, math.ceil(batches / trainer._num_gradient_accumulation_steps))


def _planned_boundaries(
    trainer: GradientDescentTrainer,
    anatomy: Anatomy,
    length: RunLength,
    steps_per_pass: int,
    depth: int,
) -> dict[int, int]:
    length = dataclasses.replace(length, steps_per_epoch=length.steps_per_epoch or steps_per_pass)
    total = length.steps or 0
    stages = [([n for n, w in trainer.model.named_parameters() if w.requires_grad], total)]
    for callback in trainer._callbacks:
        if isinstance(callback, GradualUnfreeze):
            stages = callback.shortest_stages(length)
    frozen = [(min(depth, frozen_blocks(anatomy, set(names))), steps) for names, steps in stages]
    if not frozen[0][0]:
        lowest = anatomy.describe(stages[0][0]).split(", ")[0]
        raise CannotCache(
            f"the weights of {lowest} train from the start, below any block that could be cached"
        )
    # Filling the cache costs a block one pass over the data.
    paying = [
        b for b, _ in frozen if sum(steps for one, steps in frozen if one >= b) >= steps_per_pass
    ]
    steps_at: dict[int, int] = {}
    for boundary, steps in frozen:
        if boundary := min(boundary, max(paying, default=0)):
            steps_at[boundary] = steps_at.get(boundary, 0) + steps
    if not steps_at:
        raise CannotCache(
            "no block stays frozen for a whole pass over the data, so it would save nothing"
        )
    return steps_at


def _bottom_of(model: nn.Module, anatomy: Anatomy, speedups: bool) -> Bottom:
    if not hasattr(Tensor, "nbytes"):
        raise CannotCache("it needs torch 2.1 or later")
    if isinstance(model, TransformerLanguageModel):
        if not model.training_objective.is_autoregressive:
            raise CannotCache("a masked model's rows get other masks in each epoch")
    found = find_transformers(model)
    if len(found) != 1:
        raise CannotCache(f"the model has {len(found)} Hugging Face transformers, and not one")
    ((prefix, transformer),) = found.items()
    if isinstance(model, TransformerLanguageModel) and model.training_objective.has_encoder:
        # A decoder's states depend on the prompt too, so only the encoder's are kept.
        transformer = transformer.get_encoder()
        prefix = next(name for name, part in model.named_modules() if part is transformer)
    blocks = {p: name for p, name in anatomy.block_paths.items() if p.startswith(f"{prefix}.")}
    paths = [path.removeprefix(f"{prefix}.") for path in blocks]
    if not paths or len(paths) != len(set(blocks.values())) or not hasattr(transformer, "device"):
        raise CannotCache(f"the blocks of {type(transformer).__name__} are not a module each")
    return Bottom(transformer, paths, speedups)


@contextmanager
def as_the_cache_needs(model: nn.Module) -> Iterator[None]:
    """A language model would lay each batch out anew, so that no row came twice."""
    if not isinstance(model, TransformerLanguageModel):
        yield
        return
    model.keeps_rows = True
    try:
        yield
    finally:
        model.keeps_rows = False


@contextmanager
def _leaving_no_trace(trainer: GradientDescentTrainer) -> Iterator[None]:
    modes = {module: module.training for module in trainer.model.modules()}
    try:
        with workers.outside_process_group(), preserved_random_state(), torch.no_grad():
            with metrics_kept(trainer.model), as_the_cache_needs(trainer.model):
                seed_everything("frozen")
                trainer.model.eval()
                yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def _batches(loader: DataLoader, size: int) -> Iterator[TensorDict]:
    """Not those of the loader, which may go on where it left off."""
    instances: Iterator[Instance] = loader.iter_instances()
    while chunk := list(itertools.islice(instances, size)):
        yield getattr(loader, "collate_fn", allennlp_collate)(chunk)


def _size(instance: Instance) -> int:
    fields = instance.get_padding_lengths().values()
    return max((length for field in fields for length in field.values()), default=0)


def _padded_batch(loader: DataLoader) -> TensorDict:
    """A few instances, among them two of different lengths if the data has such."""
    instances = loader.iter_instances()
    chosen = list(itertools.islice(instances, _PROBED_INSTANCES))
    if not chosen:
        raise CannotCache("there is no training data")
    if len(sizes := set(map(_size, chosen))) == 1:
        chosen += itertools.islice((one for one in instances if _size(one) not in sizes), 1)
    return getattr(loader, "collate_fn", allennlp_collate)(chosen)


def _calls(model: nn.Module, bottom: Bottom, batch: TensorDict, count: Optional[int]) -> list[Call]:
    """How the model calls its transformer. The pass ends at the call numbered `count`."""
    calls: list[Call] = []

    def note(call: Call) -> None:
        calls.append(call)
        if len(calls) == count:
            raise EnoughComputed

    with bottom.skipped(0, note), suppress(EnoughComputed):
        model(**batch)
    return calls


def _read_rows(
    trainer: GradientDescentTrainer, bottom: Bottom, most_tokens: float
) -> tuple[list[Row], bool]:
    rows, tokens = set[Row](), 0
    for loader in (trainer.data_loader, trainer._validation_data_loader):
        for batch in [] if loader is None else _batches(loader, _READ_AT_ONCE):
            calls = _calls(trainer.model, bottom, move_to_device(batch, trainer.cuda_device), 1)
            for row in (row for call in calls for row in rows_of(call) or ()):
                tokens += row.length * (row not in rows)
                if tokens > most_tokens:
                    return in_order(rows), False
                rows.add(row)
    return in_order(rows), True


def _from_rows_alone(bottom: Bottom, boundary: int, call: Call) -> Tensor:
    """What the cache would give for this call."""
    ids, rows = call["input_ids"], rows_of(call)
    assert isinstance(ids, Tensor) and rows is not None
    hidden = None
    for index, row in enumerate(rows):
        if row.length:
            (own,) = bottom.hidden_states(call_of([row], ids.device), [boundary])[boundary]
            hidden = own.new_zeros(*ids.shape, *own.shape[1:]) if hidden is None else hidden
            hidden[index, : row.length] = own
    assert hidden is not None
    return hidden


def _outputs(bottom: Bottom, rows: Sequence[Row]) -> list[Tensor]:
    """All that the transformer gives for these rows, less its values at the padding."""
    transformer = bottom.transformer
    padding = getattr(transformer.config, "pad_token_id", None) or 0
    call = call_of(rows, transformer.device, max(0, padding))
    lengths = torch.tensor([row.length for row in rows], device=transformer.device)
    is_real = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
    result = transformer(**call)
    # A decoder's keys and values are for generating.
    if isinstance(result, Mapping):
        result = [value for name, value in result.items() if name != "past_key_values"]
    return [one[is_real] if one.shape[:2] == is_real.shape else one for one in tensors_in(result)]


def _sound_steps(model: nn.Module, found: Survey, batch: TensorDict) -> dict[int, int]:
    """The boundaries at which the transformer's outputs and the loss are as without the cache.

    T5's blocks hand on a position bias, so it may be only that of the whole stack.
    """
    bottom, name = found.bottom, type(found.bottom.transformer).__name__
    alike = [row for row in found.rows if row.layout == found.rows[0].layout]
    rows = [alike[0], next((row for row in alike if row.length > 2 * alike[0].length), alike[-1])]
    loss = model(**batch)["loss"]
    # A hook may act only in training, as one that adds noise to the embeddings does.
    with replaced(model, "training", True):
        expected = _outputs(bottom, rows)
    sound = {}
    for boundary, steps in found.steps_at.items():
        with bottom.skipped(boundary, functools.partial(_from_rows_alone, bottom, boundary)):
            try:
                outputs = _outputs(bottom, rows)
            except Exception:  # any model may be here, and it may raise anything
                outputs = []
            if len(outputs) != len(expected) or not all(map(agree, expected, outputs)):
                continue
            if not agree(loss, model(**batch)["loss"]):
                raise CannotCache("the model's loss depends on the hidden states of the padding")
        sound[boundary] = steps
    if not sound:
        raise CannotCache(
            f"{name} needs more of its lowest {max(found.steps_at)} blocks than one hidden state "
            "for each token, such as each block's output, a position bias, the padding or what a "
            "hook adds"
        )
    return sound


def survey(trainer: GradientDescentTrainer, limit: float) -> Survey:
    """`limit` is in bytes. Every worker must call this."""
    model, anatomy = trainer.model, find_anatomy(trainer.model)
    if is_sharded(model):
        raise CannotCache("under fsdp all workers must run the same blocks")
    bottom = _bottom_of(model, anatomy, getattr(trainer, "_speedups", False))
    length = counted_run_length(trainer)
    steps_per_pass = _steps_per_pass(trainer, length)
    steps_at = _planned_boundaries(trainer, anatomy, length, steps_per_pass, bottom.depth)
    with _leaving_no_trace(trainer):
        batch = move_to_device(_padded_batch(trainer.data_loader), trainer.cuda_device)
        calls = _calls(model, bottom, batch, None)
        if len(calls) != 1:
            raise CannotCache(f"the model calls its transformer {len(calls)} times for a batch")
        first = in_order(rows_of(calls[0]) or ())[:1]
        if not first:
            raise CannotCache("the transformer is not called with tokens padded on the right")
        with trainer._autocast():
            states = bottom.hidden_states(call_of(first, bottom.transformer.device), steps_at)
        if any(one.shape[:2] != (1, first[0].length) for one in states.values()) or not states:
            raise CannotCache("its blocks do not give a hidden state for each token of each row")
        samples = {boundary: one[0, -1] for boundary, one in states.items()}
        widest = max(sample.nbytes for sample in samples.values())
        rows, is_all = _read_rows(trainer, bottom, limit / widest)
        if not rows:
            raise CannotCache("not one row fits in 'cache_frozen_limit_gb'")
        found = Survey(anatomy, bottom, steps_at, steps_per_pass, rows, is_all, samples)
        return dataclasses.replace(found, steps_at=_sound_steps(model, found, batch))
