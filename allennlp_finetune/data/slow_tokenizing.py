"""Text to token ids with a tokenizer that is written in Python, as Marian's and ByT5's are."""

import hashlib
import re

from transformers import PreTrainedTokenizerBase


class SlowTextEncoder:
    """It has no offsets, so it serves only where a prompt and its completion are read apart."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, parse_special_tokens: bool) -> None:
        self._tokenizer, self.parses_special_tokens = tokenizer, parse_special_tokens
        self.special_pattern = re.compile("|".join(map(re.escape, tokenizer.all_special_tokens)))

    def fingerprint(self) -> str:
        vocabulary = sorted(self._tokenizer.get_vocab().items())
        described = [self.parses_special_tokens, type(self._tokenizer).__name__, vocabulary]
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def encode_to_write(self, text: str) -> list[int]:
        return self.encode_side(text, is_target=True)

    def encode_side(self, text: str, is_target: bool) -> list[int]:
        """Marian cuts the two languages by different rules."""
        spells = not self.parses_special_tokens and bool(self.special_pattern.search(text))
        keys = {"add_special_tokens": False, "split_special_tokens": spells, "verbose": False}
        return self._tokenizer(**{"text_target" if is_target else "text": text}, **keys).input_ids
