"""From tags to the spans that they mark, by the rule of CoNLL's scorer, in any scheme."""

import re
from typing import Collection, NamedTuple, Optional, Sequence

_TAG = re.compile(r"([BIESLUM])[-_](.+)", re.IGNORECASE)
_BARE = {"B", "I", "O", "E", "S"}
# BILOU and BMES say the same in other letters.
_SAME = {"L": "E", "U": "S", "M": "I"}


class Span(NamedTuple):
    type: str
    start: int
    stop: int


class Scheme:
    def __init__(self, tags: Collection[str]) -> None:
        self._is_bare = {"O"} < set(tags) <= _BARE
        inside = [tag for tag in tags if tag.upper() != "O"]
        #: Tags that are taken for "O" when spans are scored.
        self.others = [tag for tag in inside if self.parse(tag) is None]
        self.marks_spans = 2 * len(self.others) < len(inside)

    def parse(self, tag: str) -> Optional[tuple[str, str]]:
        """B, I, E or S, and the type. None outside a span."""
        if self._is_bare and tag in _BARE:
            return None if tag == "O" else (tag, "span")
        match = _TAG.fullmatch(tag)
        return None if match is None else (_SAME.get(match[1].upper(), match[1].upper()), match[2])

    def spans(self, tags: Sequence[str]) -> list[Span]:
        spans: list[Span] = []
        is_open = False
        for index, parsed in enumerate(map(self.parse, tags)):
            if parsed is not None:
                if is_open and parsed[0] in "IE" and parsed[1] == spans[-1].type:
                    spans[-1] = spans[-1]._replace(stop=index + 1)
                else:
                    spans.append(Span(parsed[1], index, index + 1))
            is_open = parsed is not None and parsed[0] in "BI"
        return spans
