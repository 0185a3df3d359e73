"""From rows of tokens to what the model sees and what it must predict at each position."""

import zlib
from typing import Any, NamedTuple, Optional

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

NO_TARGET = -100


class Rows(NamedTuple):
    """A batch. Each tensor is (rows, length), and padding is on the right."""

    input_ids: Tensor
    attention_mask: Tensor
    #: The tokens to learn: for a causal model to predict, for a masked one to choose masks from.
    target_mask: Tensor
    #: Only in packed rows, where it starts again from 0 with each record.
    position_ids: Optional[Tensor] = None


def causal_labels(rows: Rows) -> Tensor:
    """Each position's label is the next token, if that is a target.

    tokens  a  b  c  d  <pad>
    target  .  .  x  x  .
    label   .  c  d  .  .
    """
    is_target = rows.target_mask & rows.attention_mask
    if rows.position_ids is not None:
        is_target = is_target & (rows.position_ids > 0)
    labels = torch.full_like(rows.input_ids, NO_TARGET)
    labels[:, :-1] = rows.input_ids.masked_fill(~is_target, NO_TARGET)[:, 1:]
    return labels


def unpack(rows: Rows) -> Rows:
    """Give each record of packed rows a row of its own."""
    assert rows.position_ids is not None
    real = rows.attention_mask
    starts = (rows.position_ids[real] == 0).nonzero()[1:, 0].tolist()
    ids, mask, targets = (
        pad_sequence(list(tensor[real].tensor_split(starts)), batch_first=True)
        for tensor in (rows.input_ids, real, rows.target_mask)
    )
    return Rows(ids, mask, targets)


class Masker:
    """BERT's corruption: of the chosen tokens, 80% become the mask, 10% random, and 10% stay."""

    def __init__(self, tokenizer: Any, probability: float) -> None:
        self.probability = probability
        self.mask_id = tokenizer.mask_token_id
        self.ordinary_ids = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)

    def __call__(self, rows: Rows, seed: int) -> tuple[Tensor, Tensor]:
        """(inputs, labels). A row's masks depend on it and `seed` alone, not on its batch."""
        inputs = rows.input_ids.cpu().numpy().copy()
        labels = np.full_like(inputs, NO_TARGET)
        real = rows.attention_mask.cpu().numpy()
        maskable = rows.target_mask.cpu().numpy() & real
        for ids, row_labels, is_real, is_maskable in zip(inputs, labels, real, maskable):
            candidates = np.flatnonzero(is_maskable)
            if not len(candidates):
                continue
            random = np.random.default_rng([seed, zlib.crc32(ids[is_real].tobytes())])
            count = max(1, int(self.probability * len(candidates) + random.random()))
            chosen = random.permutation(candidates)[:count]
            row_labels[chosen] = ids[chosen]
            fate = random.random(len(chosen))
            ids[chosen[fate < 0.8]] = self.mask_id
            swapped = chosen[fate >= 0.9]
            ids[swapped] = random.choice(self.ordinary_ids, len(swapped))
        device = rows.input_ids.device
        return torch.from_numpy(inputs).to(device), torch.from_numpy(labels).to(device)
