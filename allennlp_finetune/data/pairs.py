"""The rows of a seq2seq model: a prompt and its completion, each within a limit of its own."""

from typing import NamedTuple

import numpy as np

from allennlp_finetune.data.packing import Counts, Documents, Row


class Side(NamedTuple):
    limit: int
    #: How many special tokens close it. They outlast a cut, as in transformers' tokenizers.
    closing: int

    def cut(self, tokens: np.ndarray) -> np.ndarray:
        if len(tokens) <= self.limit:
            return tokens
        return np.delete(tokens, slice(self.limit - self.closing, len(tokens) - self.closing))


class Pairs:
    def __init__(self, documents: Documents, prompt: Side, target: Side) -> None:
        self._documents, self._prompt, self._target = documents, prompt, target
        self._counts = counts = Counts(max_target_length=target.limit)
        for index in range(len(self)):
            lengths = list(map(len, self._sides(index)))
            place = int(documents.file_indices[index]), int(documents.lines[index])
            if lengths[0] > prompt.limit:
                counts.truncated.add(*place)
                counts.tokens_cut_off += lengths[0] - prompt.limit
            if lengths[1] > target.limit:
                counts.truncated_targets.add(*place)
                counts.targets_cut_off += lengths[1] - target.limit
            counts.targets += min(lengths[1], target.limit)
        counts.tokens = documents.token_count - counts.tokens_cut_off - counts.targets_cut_off

    def _sides(self, index: int) -> list[np.ndarray]:
        ends = self._documents.ends
        tokens = self._documents.tokens(int(ends[index - 1]) if index else 0, int(ends[index]))
        return [tokens[tokens < 0], tokens[tokens >= 0]]

    def __len__(self) -> int:
        return len(self._documents.ends)

    def __getitem__(self, index: int) -> Row:
        prompt, target = self._sides(index)
        return Row(np.concatenate([self._prompt.cut(prompt), self._target.cut(target)]))

    def count(self) -> Counts:
        return self._counts
