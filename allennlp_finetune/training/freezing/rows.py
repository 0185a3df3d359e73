"""Reads the rows out of a call of a transformer, and makes a call of rows again."""

import itertools
from typing import Iterable, Iterator, Mapping, NamedTuple, Optional, Sequence

import numpy as np
import torch
from torch import Tensor

Call = Mapping[str, object]
_MASK = "attention_mask"
_GROUP_TOKENS = 2048


class Layout(NamedTuple):
    """All of a call but its rows."""

    #: The arguments that have a whole number for each token, such as `input_ids`.
    columns: tuple[str, ...]
    mask_type: Optional[torch.dtype]
    options: tuple[tuple[str, object], ...]


class Row(NamedTuple):
    layout: Layout
    length: int
    #: A (length, columns) array of int64.
    tokens: bytes


def _lengths(call: Call, shape: torch.Size) -> Optional[list[int]]:
    mask, positions = call.get(_MASK), call.get("position_ids")
    places = torch.arange(shape[1])
    if isinstance(mask, Tensor):
        lengths = mask.cpu().ne(0).sum(1)
        return lengths.tolist() if mask.cpu().eq(places < lengths[:, None]).all() else None
    if isinstance(positions, Tensor):  # packed rows, whose padding has the position 0
        return ((places * positions.cpu().ne(0)).amax(1) + 1).tolist()
    return [shape[1]] * shape[0]


def rows_of(call: Call) -> Optional[list[Row]]:
    """None unless the call is made of tokens that are padded on the right, and plain options."""
    tensors = {name: value for name, value in call.items() if isinstance(value, Tensor)}
    options = tuple(sorted((name, call[name]) for name in call.keys() - tensors.keys()))
    ids, columns = tensors.get("input_ids"), tuple(sorted(tensors.keys() - {_MASK}))
    if (
        ids is None
        or ids.dim() != 2
        or any(tensor.shape != ids.shape for tensor in tensors.values())
        or any(tensors[name].is_floating_point() for name in columns)
        or any(not isinstance(value, (bool, type(None))) for _, value in options)
        or (lengths := _lengths(call, ids.shape)) is None
    ):
        return None
    layout = Layout(columns, tensors[_MASK].dtype if _MASK in tensors else None, options)
    table = torch.stack([tensors[name].long() for name in columns], -1).cpu().numpy()
    return [Row(layout, n, tokens[:n].tobytes()) for tokens, n in zip(table, lengths)]


def call_of(rows: Sequence[Row], device: torch.device, padding_id: int = 0) -> Call:
    """The rows have one layout."""
    layout, lengths = rows[0].layout, torch.tensor([row.length for row in rows])
    table = np.zeros((len(layout.columns), len(rows), int(lengths.max())), np.int64)
    table[layout.columns.index("input_ids")] = padding_id
    for index, row in enumerate(rows):
        tokens = np.frombuffer(row.tokens, np.int64).reshape(row.length, -1)
        table[:, index, : row.length] = tokens.T
    tensors = dict(zip(layout.columns, torch.from_numpy(table)))
    if layout.mask_type is not None:
        tensors[_MASK] = (torch.arange(table.shape[2]) < lengths[:, None]).to(layout.mask_type)
    return {**{name: tensor.to(device) for name, tensor in tensors.items()}, **dict(layout.options)}


def in_order(rows: Iterable[Row]) -> list[Row]:
    """Each row once, in an order that does not depend on the one in which they came."""
    names: dict[Layout, str] = {}

    def place(row: Row) -> tuple[str, int, bytes]:
        if row.layout not in names:
            names[row.layout] = repr(row.layout)
        return names[row.layout], row.length, row.tokens

    return sorted({row for row in rows if row.length}, key=place)


def groups_of(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Batches that need no padding, of rows that are `in_order`.

    A product rounds by its shape. Since these groups follow from the data alone, a cache that is
    built again has the same bits.
    """
    for (_, length), alike in itertools.groupby(rows, lambda row: (row.layout, row.length)):
        while group := list(itertools.islice(alike, max(1, _GROUP_TOKENS // length))):
            yield group
