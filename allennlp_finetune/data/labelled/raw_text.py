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
    r"\p{L}|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Sen|Rep|Gov|Lt|Col|Rev|No|vs|Inc|Corp|Co|Ltd|Bros"
)
# A short name before a full stop may be any abbreviation, as in "Univ. Leeds".
_SHORT_NAME = r"\p{Lu}\p{L}{1,3}"
# A line that a program has wrapped has no room for the next word, to within this share.
_FULL = 0.9


def _sentence_end(not_after: str) -> "regex.Pattern[str]":
    return regex.compile(
        rf"(?:(?<!(?<![\w'’])(?:{not_after}))\.|[\p{{Sentence_Terminal}}--.])"
        r"[\p{Pe}\p{Pf}\"']*+(?=\s++(?!\p{Sentence_Terminal}))|[。！？]++[\p{Pe}\p{Pf}]*",
        regex.V1,
    )


#: The surest first. A wrong cut splits an entity, and a missed one only makes a longer row.
_SENTENCE_ENDS = _sentence_end(f"{_ABBREVIATION}|{_SHORT_NAME}"), _sentence_end(_ABBREVIATION)


def words_in(text: str, parts_all_scripts: bool = True) -> list[Span]:
    """Parted at spaces and punctuation, and around each character of a script without spaces."""
    return [word.span() for word in (_WORD if parts_all_scripts else _WORD_OR_HANZI).finditer(text)]


def _cut(text: str, span: Span, end: "regex.Pattern[str]") -> Iterator[Span]:
    edges = [span[0], *(match.end() for match in end.finditer(text, *span)), span[1]]
    for start, stop in zip(edges, edges[1:]):
        if stripped := text[start:stop].strip():
            start += text[start:stop].index(stripped[0])
            yield start, start + len(stripped)


def _sentences(text: str, span: Span, most: int) -> Iterator[Span]:
    for start, stop in _cut(text, span, _SENTENCE_ENDS[0]):
        is_short = stop - start <= most
        yield from [(start, stop)] if is_short else _cut(text, (start, stop), _SENTENCE_ENDS[1])


def _is_wrapped(lines: list[str]) -> bool:
    """Whether the lines end where the room did, so that sentences end inside them."""
    width = _FULL * max(map(len, lines))
    full = sum(len(f"{line} {after.split()[0]}") > width for line, after in zip(lines, lines[1:]))
    return full >= _FULL * (len(lines) - 1) and any(map(_SENTENCE_ENDS[1].search, lines))


def _within(text: str, span: Span, learned: TaggedText) -> Iterator[Span]:
    """The sentences of a long line. Neighbours stay together, up to the length that was usual."""
    held: Optional[Span] = None
    for start, stop in _sentences(text, span, learned.most_characters):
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
        lines = list(_cut(text, paragraph, _LINE_END))
        for line in [paragraph] if _is_wrapped([text[a:b] for a, b in lines]) else lines:
            is_short = line[1] - line[0] <= learned.most_characters
            yield from [line] if is_short else _within(text, line, learned)
