"""A batch of token rows, as the reader makes it and a language model takes it."""

from typing import NamedTuple, Optional

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

NO_TARGET = -100


class TokenBatch(NamedTuple):
    """A batch. Each tensor is (rows, length), and padding is on the right."""

    input_ids: Tensor
    attention_mask: Tensor
    #: The tokens to learn: for a causal model to predict, for a masked one to choose masks from.
    target_mask: Tensor
    #: Only in packed rows, where it starts again from 0 with each record.
    position_ids: Optional[Tensor] = None


def unpack(rows: TokenBatch) -> TokenBatch:
    """Give each record of packed rows a row of its own."""
    assert rows.position_ids is not None
    real = rows.attention_mask
    starts = (rows.position_ids[real] == 0).nonzero()[1:, 0].tolist()
    ids, mask, targets = (
        pad_sequence(list(tensor[real].tensor_split(starts)), batch_first=True)
        for tensor in (rows.input_ids, real, rows.target_mask)
    )
    return TokenBatch(ids, mask, targets)
