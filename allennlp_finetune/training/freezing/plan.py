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
from torch import Tensor, nn

from allennlp_compat.patch import replaced
from allennlp_finetune.backbone.placement import exact_products
from allennlp_finetune.backbone.probes import agree
from allennlp_finetune.base import workers
from allennlp_finetune.base.copies import modes_kept, tensors_in
from allennlp_finetune.base.seeding import preserved_random_state, seed_everything
from allennlp_finetune.base.shards import is_sharded
from allennlp_finetune.data.loaders import has_random_length
from allennlp_finetune.planning.anatomy import Anatomy
from allennlp_finetune.planning.structure import find_anatomy
from allennlp_finetune.tasks.task import CannotCache, Task
from allennlp_finetune.training.batches import Loaders
from allennlp_finetune.training.freezing.stack import (
    Call,
    EnoughComputed,
    FrozenStack,
    Row,
    call_of,
    in_order,
    rows_of,
)
from allennlp_finetune.training.hooks import Unfreezing
from allennlp_finetune.training.metric_state import metrics_kept
from allennlp_finetune.training.state import RunLength
from allennlp_finetune.training.stepper import Stepper

_PROBED_INSTANCES = 4
_READ_AT_ONCE = 64


@dataclasses.dataclass(frozen=True)
class CachePlan:
    anatomy: Anatomy
    stack: FrozenStack
    #: Each boundary that the run will use, from the highest, and for how many steps.
    steps_at: dict[int, int]
    steps_per_pass: int
    #: Those that fit in the limit, `in_order`.
    rows: list[Row]
    has_all_rows: bool
    #: One token's hidden state at each boundary, as it is stored.
    samples: dict[int, Tensor]
    #: In which the blocks give and take it.
    dtype: torch.dtype
    #: How often the model calls its transformer for a batch.
    call_count: int
    #: False for the validation rows of a run that validates in another precision.
    for_training: bool = True

    def size_at(self, boundary: int) -> int:
        return self.samples[boundary].nbytes * sum(row.length for row in self.rows)

    def kept_together(self, boundary: int, limit: float) -> list[int]:
        """It, and those of the next stages that fit beside it. One pass gives them all."""
        later = [one for one in self.steps_at if one <= boundary]
        sizes = itertools.accumulate(map(self.size_at, later))
        return [one for one, size in zip(later, sizes) if size <= limit or one == boundary]

    def size_within(self, limit: float) -> int:
        return sum(map(self.size_at, self.kept_together(max(self.steps_at), limit)))


def frozen_blocks(anatomy: Anatomy, trained: Collection[str]) -> int:
    """How many blocks lie below every trained weight."""
    parts = {part.name for part in anatomy.parts if any(n in trained for n in part.parameters)}
    stack = itertools.takewhile(lambda part: part not in parts, anatomy.block_paths.values())
    return 0 if "embeddings" in parts else len(list(stack))


def _steps_per_pass(loaders: Loaders, length: RunLength) -> int:
    """An epoch may be a part of a pass over the data, or of an unknown length."""
    loader = loaders.training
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
    return max(1, math.ceil(batches / loaders.batches_per_step))


def _planned_boundaries(
    model: nn.Module,
    unfreezing: Optional[Unfreezing],
    anatomy: Anatomy,
    length: RunLength,
    steps_per_pass: int,
    depth: int,
) -> dict[int, int]:
    length = dataclasses.replace(length, steps_per_epoch=length.steps_per_epoch or steps_per_pass)
    total = length.steps or 0
    stages = [([n for n, w in model.named_parameters() if w.requires_grad], total)]
    stages = stages if unfreezing is None else unfreezing.shortest_stages(length)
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


def _stack_of(task: Task, anatomy: Anatomy, speedups: bool) -> FrozenStack:
    transformer = task.frozen_stack()
    prefix = next(name for name, part in task.model.named_modules() if part is transformer)
    blocks = {p: name for p, name in anatomy.block_paths.items() if p.startswith(f"{prefix}.")}
    paths = [path.removeprefix(f"{prefix}.") for path in blocks]
    if not paths or len(paths) != len(set(blocks.values())) or not hasattr(transformer, "device"):
        raise CannotCache(f"the blocks of {type(transformer).__name__} are not a module each")
    return FrozenStack(transformer, paths, speedups)


@contextmanager
def _leaving_no_trace(task: Task) -> Iterator[None]:
    with workers.outside_process_group(), preserved_random_state(), torch.no_grad():
        with modes_kept(task.model), metrics_kept(task.model), task.rows_unchanged():
            seed_everything("frozen")
            task.model.eval()
            yield


def _batches(loader: DataLoader, size: int) -> Iterator[TensorDict]:
    """Not those of the loader, which may continue where it left off."""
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


def _calls(
    model: nn.Module, stack: FrozenStack, batch: TensorDict, count: Optional[int]
) -> list[Call]:
    """How the model calls its transformer. The pass ends at the call numbered `count`."""
    calls: list[Call] = []

    def note(call: Call) -> None:
        calls.append(call)
        if len(calls) == count:
            raise EnoughComputed

    with stack.skipped(0, note), suppress(EnoughComputed):
        model(**batch)
    return calls


def _read_rows(
    model: nn.Module,
    loaders: Sequence[Optional[DataLoader]],
    stack: FrozenStack,
    call_count: int,
    most_tokens: float,
) -> tuple[list[Row], bool]:
    rows, tokens = set[Row](), 0
    for loader in loaders:
        for batch in [] if loader is None else _batches(loader, _READ_AT_ONCE):
            calls = _calls(
                model, stack, move_to_device(batch, stack.transformer.device), call_count
            )
            for row in (row for call in calls for row in rows_of(call) or ()):
                tokens += row.length * (row not in rows)
                if tokens > most_tokens:
                    return in_order(rows), False
                rows.add(row)
    return in_order(rows), True


def _from_rows_alone(stack: FrozenStack, boundary: int, call: Call) -> Tensor:
    """What the cache would give for this call."""
    ids, rows = call["input_ids"], rows_of(call)
    assert isinstance(ids, Tensor) and rows is not None
    hidden = None
    for index, row in enumerate(rows):
        if row.length:
            (own,) = stack.hidden_states(call_of([row], ids.device), [boundary])[boundary]
            hidden = own.new_zeros(*ids.shape, *own.shape[1:]) if hidden is None else hidden
            hidden[index, : row.length] = own
    assert hidden is not None
    return hidden


def _outputs(stack: FrozenStack, rows: Sequence[Row]) -> list[Tensor]:
    """All that the transformer gives for these rows, less its values at the padding."""
    transformer = stack.transformer
    padding = getattr(transformer.config, "pad_token_id", None) or 0
    call = call_of(rows, transformer.device, max(0, padding))
    lengths = torch.tensor([row.length for row in rows], device=transformer.device)
    is_real = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
    result = transformer(**call)
    # A decoder's keys and values are for generating.
    if isinstance(result, Mapping):
        result = [value for name, value in result.items() if name != "past_key_values"]
    return [one[is_real] if one.shape[:2] == is_real.shape else one for one in tensors_in(result)]


@exact_products()
def _sound_steps(model: nn.Module, found: CachePlan, batch: TensorDict) -> dict[int, int]:
    """The boundaries at which the transformer's outputs and the loss are as without the cache.

    T5's blocks hand on a position bias, so it may be only that of the whole stack.
    """
    stack, name = found.stack, type(found.stack.transformer).__name__
    alike = [row for row in found.rows if row.shape == found.rows[0].shape]
    rows = [alike[0], next((row for row in alike if row.length > 2 * alike[0].length), alike[-1])]
    loss = model(**batch)["loss"]
    # A hook may act only in training, as one that adds noise to the embeddings does.
    with replaced(model, "training", True):
        expected = _outputs(stack, rows)
    sound = {}
    for boundary, steps in found.steps_at.items():
        with stack.skipped(boundary, functools.partial(_from_rows_alone, stack, boundary)):
            try:
                outputs = _outputs(stack, rows)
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


def plan_cache(
    stepper: Stepper, loaders: Loaders, unfreezing: Optional[Unfreezing], limit: float
) -> CachePlan:
    """`limit` is in bytes. Every worker must call this."""
    task, model, anatomy = stepper.task, stepper.task.model, find_anatomy(stepper.task.model)
    if is_sharded(model):
        raise CannotCache("under fsdp all workers must run the same blocks")
    stack = _stack_of(task, anatomy, stepper.speedups)
    length = loaders.counted(stepper.state.length)
    steps_per_pass = _steps_per_pass(loaders, length)
    steps_at = _planned_boundaries(model, unfreezing, anatomy, length, steps_per_pass, stack.depth)
    with _leaving_no_trace(task):
        batch = move_to_device(_padded_batch(loaders.training), loaders.device)
        calls = _calls(model, stack, batch, None)
        if not calls:
            raise CannotCache("the model does not call its transformer")
        first = in_order(rows_of(calls[0]) or ())[:1]
        if not first:
            raise CannotCache("the transformer is not called with tokens padded on the right")
        with stepper.autocast(loaders.device):
            states = stack.hidden_states(call_of(first, stack.transformer.device), steps_at)
        if any(one.shape[:2] != (1, first[0].length) for one in states.values()) or not states:
            raise CannotCache("its blocks do not give a hidden state for each token of each row")
        dtype = next(iter(states.values())).dtype
        stored = torch.bfloat16 if (stepper.precision, dtype) == ("bf16", torch.float32) else dtype
        samples = {boundary: one[0, -1].to(stored) for boundary, one in states.items()}
        widest = max(sample.nbytes for sample in samples.values())
        served = loaders.training, None if stepper.validates_in_fp32 else loaders.validation
        rows, is_all = _read_rows(model, served, stack, len(calls), limit / widest)
        if not rows:
            raise CannotCache("not one row fits in 'cache_frozen_limit_gb'")
        found = CachePlan(
            anatomy, stack, steps_at, steps_per_pass, rows, is_all, samples, dtype, len(calls)
        )
        return dataclasses.replace(found, steps_at=_sound_steps(model, found, batch))


def plan_validation(
    found: CachePlan, stepper: Stepper, loaders: Loaders, limit: float
) -> Optional[CachePlan]:
    """For a run that trains in bf16 and validates in fp32. None if there is nothing to keep."""
    if not stepper.validates_in_fp32:
        return None
    stack, model = found.stack, stepper.task.model
    with _leaving_no_trace(stepper.task):
        call = call_of(found.rows[:1], stack.transformer.device)
        samples = {b: one[0, -1] for b, one in stack.hidden_states(call, found.steps_at).items()}
        most_tokens = limit / max(sample.nbytes for sample in samples.values())
        rows, is_all = _read_rows(model, [loaders.validation], stack, found.call_count, most_tokens)
    if not rows:
        return None
    dtype = next(iter(samples.values())).dtype
    return dataclasses.replace(
        found, rows=rows, has_all_rows=is_all, samples=samples, dtype=dtype, for_training=False
    )
