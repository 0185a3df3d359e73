"""Joins a sentence's words as a person would have typed them, since that is what gets tagged."""

import random
from typing import Optional, Sequence

import regex

from allennlp_finetune.data.tokenizing import Span
from allennlp_finetune.writing_systems import UNSPACED_CHARACTER, is_unspaced

_CLOSES = regex.compile(r"(?i)[.,!?…]+|[;:%\p{Pe}\p{Pf}]|['’](s|m|d|re|ve|ll)|n['’]t")
_OPENS = regex.compile(r"[\p{Ps}\p{Pi}¿¡$£¥]")
_CONTRACTED = regex.compile(r"(?i)s|t|m|d|re|ve|ll")
_PUNCTUATION = regex.compile(r"[\p{P}\p{S}]+")
# The share of the gaps at punctuation that training sees the other way. People's typing differs.
_VARIED = 0.25


def _glued_gaps(words: Sequence[str]) -> list[bool]:
    has_no_spaces, is_quoting, glued = is_unspaced("".join(words)), False, []
    for index, (left, right) in enumerate(zip(words, words[1:])):
        is_quoting ^= left == '"'
        rest = words[index + 1 : index + 3] if right in ("'", "’") else (left, right)
        unspaced = sum(bool(UNSPACED_CHARACTER.match(edge)) for edge in (left[-1:], right[:1]))
        are_words = not unspaced and len(left) > 1 and len(right) > 1
        glued.append(
            bool(_CLOSES.fullmatch(right) or _OPENS.fullmatch(left))
            or (is_quoting and '"' in (left, right))
            or (rest[0] in ("'", "’") and bool(_CONTRACTED.fullmatch(rest[-1])))
            or unspaced == 2
            or (has_no_spaces and not are_words)
        )
    return glued


def joined(words: Sequence[str], glued: Optional[Sequence[bool]] = None) -> tuple[str, list[Span]]:
    """The text, and where each word lies in it. By default a space follows each word."""
    parts, spans, start = [], [], 0
    for index, word in enumerate(words):
        gap = "" if not index or (glued and glued[index - 1]) else " "
        parts.append(gap + word)
        spans.append((start + len(gap), start := start + len(gap) + len(word)))
    return "".join(parts), spans


def typed(words: Sequence[str], seed: Optional[int] = None) -> tuple[str, list[Span]]:
    """With a seed, for training, some of the punctuation is spaced the other way."""
    glued = _glued_gaps(words)
    if seed is not None:
        chance = random.Random(seed)
        for index, pair in enumerate(zip(words, words[1:])):
            if any(map(_PUNCTUATION.fullmatch, pair)):
                glued[index] ^= chance.random() < _VARIED
    return joined(words, glued)
