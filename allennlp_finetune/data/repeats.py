"""Recognises records with the same input, so that none is both trained on and scored."""

import hashlib
import unicodedata
from collections import Counter
from typing import Iterable, NamedTuple, Optional, Sequence

from allennlp.common.util import JsonDict

from allennlp_finetune.data.errors import DataError


class Inputs(NamedTuple):
    """Digests of what a record puts to the model."""

    whole: int
    #: Of a chat, the contexts of the replies before its last.
    earlier: tuple[int, ...] = ()
    #: What it counts for among the scored records.
    weight: int = 1
    #: True for a short line of plain text, such as a heading.
    may_repeat: bool = False


def digest(blocks: Iterable[str]) -> int:
    found = hashlib.blake2b(digest_size=8)
    for block in blocks:
        found.update(block.encode(errors="replace"))
    return int.from_bytes(found.digest(), "big")


def plain(text: str) -> str:
    """The same however its spaces and accents were typed."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def inputs_of_texts(texts: Iterable[str]) -> Inputs:
    return Inputs(digest(plain(text) + "\n" for text in texts))


class Seen:
    """A set of inputs. A chat also matches each chat that it continues, or that continues it."""

    def __init__(self, inputs: Iterable[Optional[Inputs]] = ()) -> None:
        self.weights: Counter[int] = Counter()
        self._continued_by: dict[int, set[int]] = {}
        for one in filter(None, inputs):
            self.add(one)

    def add(self, inputs: Inputs) -> None:
        self.weights[inputs.whole] += inputs.weight
        for context in inputs.earlier:
            self._continued_by.setdefault(context, set()).add(inputs.whole)

    def matches(self, inputs: Inputs) -> set[int]:
        own = {one for one in (inputs.whole, *inputs.earlier) if one in self.weights}
        return own.union(self._continued_by.get(inputs.whole, ()))


class Scored(NamedTuple):
    """The validation or the test data."""

    #: Its key and its path, for a message.
    name: str
    inputs: Seen


class HeldOut:
    """Keeps the scored inputs out of one reading of the training data."""

    def __init__(self, scored: Sequence[Scored] = ()) -> None:
        self._scored = scored
        self._matched: list[set[int]] = [set() for _ in scored]

    def __bool__(self) -> bool:
        return bool(self._scored)

    def describe(self) -> list[int]:
        return [digest(map(str, sorted(one.inputs.weights.items()))) for one in self._scored]

    def excludes(self, inputs: Optional[Inputs]) -> bool:
        if inputs is None:
            return False
        found = [one.inputs.matches(inputs) for one in self._scored]
        for matched, new in zip(self._matched, found):
            matched.update(new)
        return any(found) and not inputs.may_repeat

    def shares(self) -> list[float]:
        """Of each scored set, how much had a copy in the training data."""
        weights = (one.inputs.weights for one in self._scored)
        return [
            sum(map(own.__getitem__, matched)) / max(1, sum(own.values()))
            for own, matched in zip(weights, self._matched)
        ]


def refuse_copies(data_path: object, scored: Sequence[Scored], shares: Sequence[float]) -> None:
    for one, share in zip(scored, shares):
        if share > 0.5:
            raise DataError(
                f"{share:.0%} of {one.name} is also in the training data, {data_path!r}, so its "
                "score would not tell how the model does on new inputs. Score other data, or use "
                "FILE#train and FILE#validation. If that is meant, set the reader's "
                "'allow_overlap' to true."
            )


def inputs_of_chat(messages: Sequence[JsonDict], replies: Sequence[int], tools: object) -> Inputs:
    """`replies` are the places of the messages that are learned."""
    contexts = [digest([repr(tools)])]
    for message in messages:
        calls = message.get("tool_calls")
        texts = str(contexts[-1]), message["role"], message["content"], repr(calls)
        contexts.append(inputs_of_texts(texts).whole)
    # A greeting that opens a chat has no input. A chat of nothing else goes by its own words.
    *earlier, whole = [contexts[place] for place in replies if place] or contexts[-1:]
    return Inputs(whole, tuple(earlier))
