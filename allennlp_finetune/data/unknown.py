"""Counts the text that a tokenizer has no token for."""

from typing import Optional

import numpy as np
from transformers import PreTrainedTokenizerBase

from allennlp_finetune.data.documents import Encoded, split_marks
from allennlp_finetune.data.notes import Notes

GROUP = "unknown"


class UnknownTokens:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        others = (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id)
        #: None for a tokenizer of bytes, which gives that name to its end token.
        self.id: Optional[int] = (
            None if tokenizer.unk_token_id in others else tokenizer.unk_token_id
        )
        self._special = set(tokenizer.all_special_ids) - {self.id}

    def count_row(self, ids: list[int], notes: Notes) -> None:
        if self.id is not None:
            notes.count(GROUP, "of", sum(one not in self._special for one in ids))
            if self.id in ids:
                notes.count(GROUP, "tokens", ids.count(self.id))

    def count(self, encoded: Encoded, notes: Notes) -> None:
        if self.id is None:
            return
        ids = split_marks(encoded.tokens)[0]
        notes.count(GROUP, "of", len(ids) - int(np.isin(ids, list(self._special)).sum()))
        if len(places := np.flatnonzero(ids == self.id)):
            document = int(np.searchsorted(encoded.ends, places[0], side="right"))
            line = encoded.lines[document] if document < len(encoded.lines) else None
            notes.count(GROUP, "tokens", len(places), line)
