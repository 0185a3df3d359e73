"""From labelled texts and tagged words to rows, with the tokens that a pipeline would give."""

import bisect
import hashlib
from typing import Iterable, Iterator, Optional, Sequence

import tokenizers
from allennlp.common.util import JsonDict
from transformers import PreTrainedTokenizerFast

from allennlp_finetune.data.documents import Encoded
from allennlp_finetune.data.errors import MAX_SENTENCE_CHARACTERS, RecordError, excerpt
from allennlp_finetune.data.labelled.rows import LabelledRow, stored
from allennlp_finetune.data.notes import Notes
from allennlp_finetune.data.records import Record
from allennlp_finetune.data.tokenizing import Span
from allennlp_finetune.registration import require

# No token is this long, but for runs of space. The rest of a huge text need not be tokenized.
_CHARACTERS_A_TOKEN = 64
# The share of a window, at each end, that is only context for the words between.
_MARGIN = 1 / 8


class RowEncoder:
    name = ""
    stays_whole = True

    def __init__(self, tokenizer: PreTrainedTokenizerFast, max_length: int, texts: int) -> None:
        shortest = tokenizer.num_special_tokens_to_add(pair=texts > 1) + texts
        require(max_length >= shortest, "max_length", max_length, f"at least {shortest}")
        self.max_length = max_length
        # A copy, since transformers sets the truncation of its own anew at each call.
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._has_types = "token_type_ids" in tokenizer.model_input_names

    def describe(self) -> list[object]:
        digest = hashlib.sha256(self._backend.to_str().encode()).hexdigest()
        return [self.name, self.max_length, self._has_types, tokenizers.__version__, digest]

    def is_empty(self, fields: JsonDict) -> bool:
        raise NotImplementedError

    def rows(self, fields: JsonDict, notes: Notes) -> list[LabelledRow]:
        raise NotImplementedError

    def _count(self, fields: JsonDict, notes: Notes) -> None:
        raise NotImplementedError

    def _numbered_rows(
        self, records: Iterable[Record], notes: Notes
    ) -> Iterator[tuple[int, LabelledRow]]:
        for line, _, fields in records:
            self._count(fields, notes)
            for row in self.rows(fields, notes):
                notes.count("sizes", "tokens", len(row.input_ids))
                yield line, row

    def encode(self, records: Iterable[Record], notes: Notes) -> Iterator[Encoded]:
        return stored(self._numbered_rows(records, notes))


class TextRows(RowEncoder):
    name = "labelled"

    def __init__(self, tokenizer: PreTrainedTokenizerFast, max_length: int, texts: int) -> None:
        super().__init__(tokenizer, max_length, texts)
        self._side = tokenizer.truncation_side
        marks = map(tokenizer.num_special_tokens_to_add, (False, True))
        self._hides_border = texts > 1 and len(set(marks)) == 1 and not self._has_types
        self._backend.enable_truncation(max_length, direction=self._side)

    def is_empty(self, fields: JsonDict) -> bool:
        return not any(text.strip() for text in fields["texts"])

    def _count(self, fields: JsonDict, notes: Notes) -> None:
        for label in fields["labels"]:
            notes.count("labels", label)
        notes.count("labels_a_record", str(len(fields["labels"])))

    def _shortened(self, text: str) -> str:
        most = self.max_length * _CHARACTERS_A_TOKEN
        while len(text) > most:
            part = text[:most] if self._side == "right" else text[-most:]
            if self._backend.encode(part).overflowing:
                return part
            most *= 4
        return text

    def rows(self, fields: JsonDict, notes: Notes) -> list[LabelledRow]:
        texts = list(map(self._shortened, fields["texts"]))
        # transformers takes an empty second text for none.
        encoding = self._backend.encode(texts[0], *filter(None, texts[1:]))
        if self._hides_border:
            notes.warn(
                "this tokenizer puts nothing between the two texts of a pair, not even a space. "
                "End the first with a mark of your own, or use an encoder such as BERT."
            )
        if encoding.overflowing:
            notes.warn(
                f"a text is truncated to {self.max_length} tokens. To keep more, raise the "
                "reader's 'max_length', as far as the model allows."
            )
        if not encoding.ids:
            raise RecordError(f"the text {excerpt(texts[0])} has no token, so it has no label.")
        types = encoding.type_ids if self._has_types else None
        return [LabelledRow(encoding.ids, types, texts, fields["labels"])]


def spans_when_joined(words: Sequence[str]) -> list[Span]:
    """Where each word lies, once they are joined with spaces."""
    spans, start = [], 0
    for word in words:
        spans.append((start, start + len(word)))
        start += len(word) + 1
    return spans


class WordRows(RowEncoder):
    """A word is tagged at its first token. A long sentence gets windows, and a word one of them.

    sentence    a b c d e f g h i j         capitals are tagged in that row
    rows        A B C D e f
                      d E F G H i
                        e f g h I J
    """

    name = "tagged"

    def __init__(self, tokenizer: PreTrainedTokenizerFast, max_length: int) -> None:
        super().__init__(tokenizer, max_length, 1)
        self._unknown = tokenizer.unk_token or "?"

    def is_empty(self, fields: JsonDict) -> bool:
        return not fields.get("tokens", fields.get("text"))

    def _count(self, fields: JsonDict, notes: Notes) -> None:
        if fields["tags"] is None:
            raise RecordError(
                f"the word {excerpt(fields['tokens'][0])} has no tag. Put each word's tag after "
                "it, with a tab or a space between, or set the reader's 'delimiter'."
            )
        if "" in fields["tokens"]:
            notes.warn("a word is empty, and is read as an unknown one. Fill it in, or remove it.")
        lines = fields.get("lines") or [notes.line] * len(fields["tags"])
        for tag, line in zip(fields["tags"], lines):
            notes.count("labels", tag, line=line)

    def _first_tokens(
        self, text: str, spans: Sequence[Span]
    ) -> tuple[tokenizers.Encoding, range, list[Optional[int]]]:
        """Also the text's own tokens among the special ones. A word may have no token."""
        if len(text) > MAX_SENTENCE_CHARACTERS:
            raise RecordError(
                f"this sentence has more than {MAX_SENTENCE_CHARACTERS:,} characters. Split it."
            )
        encoding = self._backend.encode(text)
        own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence == 0]
        body = range(own[0], own[-1] + 1) if own else range(0)
        offsets = encoding.offsets[body.start : body.stop]
        ends = [end for _, end in offsets]
        firsts: list[Optional[int]] = []
        for start, stop in spans:
            index = bisect.bisect_right(ends, start)
            is_found = index < len(ends) and offsets[index][0] < stop and start < stop
            firsts.append(index if is_found else None)
        return encoding, body, firsts

    def _windows(
        self,
        encoding: tokenizers.Encoding,
        body: range,
        firsts: list[int],
        words: list[str],
        tags: Optional[list[str]],
    ) -> list[LabelledRow]:
        ids, types = encoding.ids, encoding.type_ids
        room = self.max_length - (len(ids) - len(body))
        margin = int(room * _MARGIN) if len(body) > room else 0
        parts = []
        for start in range(0, len(body), room - 2 * margin):
            low, high = (bisect.bisect_left(firsts, n) for n in (start, start + room - 2 * margin))
            if low < high:
                parts.append((max(0, min(start - margin, len(body) - room)), slice(low, high)))

        def framed(values: list[int], start: int) -> list[int]:
            kept = body[start : start + room]
            return values[: body.start] + values[kept.start : kept.stop] + values[body.stop :]

        return [
            LabelledRow(
                framed(ids, start),
                framed(types, start) if self._has_types else None,
                words[own],
                None if tags is None else tags[own],
                [body.start + first - start for first in firsts[own]],
                number,
                len(parts),
            )
            for number, (start, own) in enumerate(parts)
        ]

    def rows(self, fields: JsonDict, notes: Notes) -> list[LabelledRow]:
        words = spelled = fields["tokens"]
        encoding, body, firsts = self._first_tokens(" ".join(words), spans_when_joined(words))
        if None in firsts:  # the tokenizer drops some characters, such as a zero-width space
            spelled = [self._unknown if at is None else word for word, at in zip(words, firsts)]
            found = self._first_tokens(" ".join(spelled), spans_when_joined(spelled))
            encoding, body, firsts = found
        positions = [first for first in firsts if first is not None]
        if len(positions) < len(words):
            raise RecordError(f"the word {excerpt(words[firsts.index(None)])} has no token.")
        return self._windows(encoding, body, positions, words, fields["tags"])

    def rows_of_text(self, text: str) -> tuple[list[LabelledRow], list[Span]]:
        """The words of a raw text are parted at spaces and punctuation, and around each hanzi."""
        splitters = tokenizers.pre_tokenizers
        hanzi = splitters.Split(tokenizers.Regex(r"\p{Han}"), "isolated")
        splitter = splitters.Sequence([splitters.BertPreTokenizer(), hanzi])
        spans = [span for _, span in splitter.pre_tokenize_str(text[:MAX_SENTENCE_CHARACTERS])]
        encoding, body, firsts = self._first_tokens(text, spans)
        spans = [span for span, first in zip(spans, firsts) if first is not None]
        positions = [first for first in firsts if first is not None]
        words = [text[start:stop] for start, stop in spans]
        return self._windows(encoding, body, positions, words, None), spans
