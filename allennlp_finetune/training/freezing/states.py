"""`CachedStates`: the frozen blocks' output for a plan's rows, in one precision."""

import functools
import hashlib
import itertools
import logging
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Optional, Sequence, Union

import numpy as np
import torch
import transformers
from torch import Tensor

from allennlp_finetune.backbone.reloadable import checksum
from allennlp_finetune.base import console
from allennlp_finetune.base.console import LOG_ONLY
from allennlp_finetune.training.freezing import files
from allennlp_finetune.training.freezing.plan import CachePlan, frozen_blocks
from allennlp_finetune.training.freezing.stack import (
    Call,
    Row,
    call_of,
    groups_of,
    in_order,
    rows_of,
)
from allennlp_finetune.training.stepper import Stepper

logger = logging.getLogger(__name__)

_FORMAT = 1


class CachedStates:
    """The limits are in bytes: that of all workers, and this one's."""

    def __init__(
        self, stepper: Stepper, found: CachePlan, folder: Path, whole_limit: float, limit: float
    ) -> None:
        self._stepper, self._task, self._folder = stepper, stepper.task, folder
        self._whole_limit, self._limit = whole_limit, limit
        self._plan: Optional[CachePlan] = found
        self._boundary = 0
        # Validation's states follow training's, so the console need not hear of them too.
        self._say = functools.partial(logger.info, extra=None if found.for_training else LOG_ONLY)
        ends = itertools.accumulate(row.length for row in found.rows)
        self._starts = {row: end - row.length for row, end in zip(found.rows, ends)}
        digest = hashlib.sha256()
        for shape, alike in itertools.groupby(found.rows, lambda row: row.shape):
            digest.update(repr(shape).encode())
            for row in alike:
                digest.update(b"%d " % row.length + row.tokens)
        self._rows_digest = digest.hexdigest()
        self._path: Optional[Path] = None

    def _weights_below(self, boundary: int) -> list[Tensor]:
        assert self._plan is not None
        anatomy = self._plan.anatomy
        parts = {"embeddings", *list(anatomy.block_paths.values())[:boundary]}
        return [self._weights[n] for p in anatomy.parts if p.name in parts for n in p.parameters]

    def _paths(self, found: CachePlan, boundaries: Sequence[int]) -> dict[int, Path]:
        transformer = found.stack.transformer
        sums = {weight: checksum(weight) for weight in self._weights_below(max(boundaries))}
        settings = [
            _FORMAT,
            self._rows_digest,
            transformer.config.to_json_string(),
            [checksum(buffer) for buffer in transformer.buffers()],
            torch.__version__,
            transformers.__version__,
        ]
        paths = {}
        for boundary in boundaries:
            # A sample of the output stands for the device, the precision and an adapter's scale.
            own = [checksum(found.samples[boundary]), *map(sums.get, self._weights_below(boundary))]
            name = hashlib.sha256(repr([settings, own]).encode()).hexdigest()[:40]
            paths[boundary] = self._folder / f"{name}{files.SUFFIX}"
        return paths

    def _signature(self) -> list[Union[bool, int]]:
        """It changes when a weight thaws, and when anything but `.data` writes to a frozen one."""
        return [w.requires_grad or -w._version - 1 for w in self._weights.values()]

    def follow_weights(self) -> None:
        """Have the cache of the present boundary and weights at hand."""
        found = self._plan
        if found is None:
            return
        self._weights: dict[str, Tensor] = dict(self._task.model.named_parameters())
        self._followed = self._signature()
        found.stack.follow_tensors()
        frozen = frozen_blocks(
            found.anatomy, {n for n, w in self._weights.items() if w.requires_grad}
        )
        before = self._boundary
        self._boundary = max((one for one in found.steps_at if one <= frozen), default=0)
        if not self._boundary:
            if before:
                self._say(
                    "'cache_frozen' ends here, because "
                    + (
                        "the blocks that train need more of the frozen ones than a hidden state."
                        if frozen
                        else "the lowest block or its input trains."
                    )
                )
            return
        paths = self._paths(found, found.kept_together(self._boundary, self._limit))
        if paths[self._boundary] == self._path:
            return
        self._path, size = paths[self._boundary], found.size_at(self._boundary)
        try:
            states = files.open_file(self._path, size)
            is_new = states is None
            self._states = self._fill(found, paths) if states is None else states
        except OSError as error:
            logger.warning(
                f"'cache_frozen' is not used, because {self._folder} cannot be written "
                f"({(error.__cause__ or error).args[-1]}). Free some space, or name another folder."
            )
            self._plan, self._boundary = None, 0
            return
        blocks = list(found.anatomy.block_paths.values())[: self._boundary]
        names = [name for block in blocks for name in found.anatomy.select(block, "cache_frozen")]
        self._say(
            f"{'Cached' if is_new else 'Reusing'} the output of {found.anatomy.describe(names)} "
            f"for {len(found.rows):,} rows ({size / 1e6:,.0f} MB)."
        )

    def _spare_bytes(self) -> int:
        """For three checkpoints with Adam's state, the best weights, an export and an archive."""
        held = [w for group in self._stepper.optimizer.param_groups for w in group["params"]]
        return 9 * sum(w.nbytes for w in held) + 3 * sum(w.nbytes for w in self._weights.values())

    def _fill(self, found: CachePlan, paths: dict[int, Path]) -> np.ndarray:
        path, size = paths[self._boundary], found.size_at(self._boundary)
        self._folder.mkdir(parents=True, exist_ok=True)
        path_was_there = path.exists()
        with files.locked(list(paths.values())):
            # Another run may have written it meanwhile.
            states = None if path_was_there else files.open_file(path, size)
            if states is None:
                missing = {b: one for b, one in paths.items() if one == path or not one.exists()}
                total = sum(map(found.size_at, missing))
                files.make_room(
                    self._folder, total, self._whole_limit, self._spare_bytes(), paths.values()
                )
                files.write_files(missing, self._pieces(found, list(missing), total))
                states = files.open_file(path, size)
        if states is None:
            raise OSError("its file vanished")
        return states

    def _pieces(
        self, found: CachePlan, boundaries: Sequence[int], total: int
    ) -> Iterator[dict[int, np.ndarray]]:
        with console.saving("caching the frozen blocks", total) as advance:
            for group in groups_of(found.rows):
                states = self._compute(found, group, boundaries)
                piece = {
                    b: one.cpu().flatten().view(torch.uint8).numpy() for b, one in states.items()
                }
                advance(sum(map(len, piece.values())))
                yield piece

    def _compute(
        self, found: CachePlan, rows: list[Row], boundaries: Sequence[int]
    ) -> dict[int, Tensor]:
        call = call_of(rows, found.stack.transformer.device)
        with self._stepper.autocast(found.stack.transformer.device, found.for_training):
            states = found.stack.hidden_states(call, boundaries)
        return {boundary: one.to(found.samples[boundary]) for boundary, one in states.items()}

    def _look_up(self, call: Call) -> Optional[Tensor]:
        found, ids, rows = self._plan, call.get("input_ids"), rows_of(call)
        if found is None or rows is None or not any(row in self._starts for row in rows):
            return None
        assert isinstance(ids, Tensor)
        sample, width = found.samples[self._boundary], found.samples[self._boundary].nbytes
        raw = np.zeros((len(rows), ids.size(1) * width), np.uint8)
        for index, row in enumerate(rows):
            if (start := self._starts.get(row)) is not None:
                size = row.length * width
                raw[index, :size] = self._states[start * width : start * width + size]
        hidden = torch.from_numpy(raw).view(sample.dtype).view(*ids.shape, *sample.shape)
        hidden = hidden.to(ids.device)
        for group in groups_of(in_order(row for row in rows if row not in self._starts)):
            own = dict(zip(group, self._compute(found, group, [self._boundary])[self._boundary]))
            for index, row in enumerate(rows):
                if row in own:
                    hidden[index, : row.length] = own[row]
        return hidden.to(found.dtype)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Around one forward pass."""
        if self._plan is not None and self._signature() != self._followed:
            self.follow_weights()
        if self._plan is None or not self._boundary:
            yield
            return
        with self._plan.stack.skipped(self._boundary, self._look_up):
            with self._task.rows_unchanged():
                yield
