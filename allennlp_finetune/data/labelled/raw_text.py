"""Finds the words and the sentences of a text that is to be tagged."""

from typing import Iterator, Optional

import regex

from allennlp_finetune.data.tokenizing import Span
from allennlp_finetune.modeling.tasks.example import TaggedText
from allennlp_finetune.writing_systems import UNSPACED

_MARKS = r"\p{P}!-/:-@\[-`{-~"
_WORD = regex.compile(rf"[{UNSPACED}]\p{{M}}*|[{_MARKS}]|[^\s{_MARKS}{UNSPACED}]+")
_WORD_OR_HANZI = regex.compile(rf"[\p{{Han}}{_MARKS}]|[^\s{_MARKS}\p{{Han}}]+")
_PARAGRAPH_END = regex.compile(r"(?:\R[^\S\r\n]*){2,}|[\u2029\f]")
_LINE_END = regex.compile(r"\R")
_ABBREVIATION = (
    r"(?:(?<![\w'’])(?:\p{L}|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Sen|Rep|Gov|Lt|Col|Rev|No|vs))"
)
_SENTENCE_END = regex.compile(
    rf"(?:(?<!{_ABBREVIATION})\.|[\p{{Sentence_Terminal}}--.])[\p{{Pe}}\p{{Pf}}\"']*+"
    r"(?=\s++(?!\p{Sentence_Terminal}))|[。！？]++[\p{Pe}\p{Pf}]*",
    regex.V1,
)


def words_in(text: str, parts_all_scripts: bool = True) -> list[Span]:
    """Parted at spaces and punctuation, and around each character of a script without spaces."""
    return [word.span() for word in (_WORD if parts_all_scripts else _WORD_OR_HANZI).finditer(text)]


def _cut(text: str, span: Span, end: "regex.Pattern[str]") -> Iterator[Span]:
    edges = [span[0], *(match.end() for match in end.finditer(text, *span)), span[1]]
    for start, stop in zip(edges, edges[1:]):
        if stripped := text[start:stop].strip():
            start += text[start:stop].index(stripped[0])
            yield start, start + len(stripped)


def _within(text: str, span: Span, learned: TaggedText) -> Iterator[Span]:
    """The sentences of a long line. Neighbours stay together, up to the length that was usual."""
    held: Optional[Span] = None
    for start, stop in _cut(text, span, _SENTENCE_END):
        if held is not None and stop - held[0] > learned.usual_characters:
            yield held
            held = None
        held = start if held is None else held[0], stop
    yield held or span


def sentences_in(text: str, learned: TaggedText) -> Iterator[Span]:
    """The parts that are tagged by themselves. A paragraph like the data's rows stays whole."""
    for paragraph in _cut(text, (0, len(text)), _PARAGRAPH_END):
        if paragraph[1] - paragraph[0] <= learned.most_characters:
            yield paragraph
            continue
        for line in _cut(text, paragraph, _LINE_END):
            is_short = line[1] - line[0] <= learned.most_characters
            yield from [line] if is_short else _within(text, line, learned)
