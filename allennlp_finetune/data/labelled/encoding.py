"""From labelled texts to rows, with the tokens that a pipeline would give."""

import hashlib
from typing import Iterable, Iterator, Optional

import tokenizers
from allennlp.common.util import JsonDict
from transformers import PreTrainedTokenizerFast

from allennlp_finetune.data.documents import Encoded
from allennlp_finetune.data.errors import RecordError, excerpt
from allennlp_finetune.data.labelled import misreadings
from allennlp_finetune.data.labelled.rows import LabelledRow, stored
from allennlp_finetune.data.notes import Notes
from allennlp_finetune.data.records import Record
from allennlp_finetune.data.repeats import Inputs, inputs_of_texts
from allennlp_finetune.data.unknown import UnknownTokens
from allennlp_finetune.modeling.tasks.example import as_number
from allennlp_finetune.registration import require

# No token is this long, but for runs of space. The rest of a huge text need not be tokenized.
_CHARACTERS_A_TOKEN = 64


class RowEncoder:
    name = ""
    stays_whole = True

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, max_length: int, texts: int, parses: bool
    ) -> None:
        """With `parses`, text that spells a special token becomes that token."""
        shortest = tokenizer.num_special_tokens_to_add(pair=texts > 1) + texts
        require(max_length >= shortest, "max_length", max_length, f"at least {shortest}")
        self.max_length, self._parses, self.unknown = max_length, parses, UnknownTokens(tokenizer)
        # A copy, since transformers sets the truncation of its own anew at each call.
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._has_types = "token_type_ids" in tokenizer.model_input_names

    def describe(self) -> list[object]:
        digest = hashlib.sha256(self._backend.to_str().encode()).hexdigest()
        settings = self.name, self.max_length, self._has_types, self._parses
        return [*settings, tokenizers.__version__, digest]

    def tokenize(
        self, *texts: str, backend: Optional[tokenizers.Tokenizer] = None
    ) -> tokenizers.Encoding:
        backend = backend or self._backend
        if hasattr(backend, "encode_special_tokens"):
            backend.encode_special_tokens = not self._parses  # pickling loses it
        return backend.encode(*texts)

    def is_empty(self, fields: JsonDict) -> bool:
        raise NotImplementedError

    def texts_of(self, fields: JsonDict) -> list[str]:
        raise NotImplementedError

    def inputs(self, fields: JsonDict) -> Optional[Inputs]:
        """An uncased model cannot tell "Rome" from "rome", so those are repeats too."""
        normalizer, most = self._backend.normalizer, self.max_length * _CHARACTERS_A_TOKEN
        return inputs_of_texts(
            normalizer.normalize_str(text) if normalizer and len(text) <= most else text
            for text in map(str.strip, self.texts_of(fields))
        )

    def rows(self, fields: JsonDict, notes: Notes, number: int = 0) -> list[LabelledRow]:
        """`number` is the record's place in its file."""
        raise NotImplementedError

    def survey(self, fields: JsonDict, notes: Notes) -> None:
        """Count what a record says about the whole of its file, on either side of a split."""
        raise NotImplementedError

    def count(self, fields: JsonDict, notes: Notes) -> None:
        raise NotImplementedError

    def _numbered_rows(
        self, records: Iterable[Record], notes: Notes
    ) -> Iterator[tuple[int, LabelledRow]]:
        for number, (line, _, fields) in enumerate(records):
            self.count(fields, notes)
            for row in self.rows(fields, notes, number):
                notes.count("sizes", "tokens", len(row.input_ids))
                self.unknown.count_row(row.input_ids, notes)
                yield line, row

    def encode(self, records: Iterable[Record], notes: Notes) -> Iterator[Encoded]:
        return stored(self._numbered_rows(records, notes))


class TextRows(RowEncoder):
    name = "labelled"

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, max_length: int, texts: int, parses: bool
    ) -> None:
        super().__init__(tokenizer, max_length, texts, parses)
        self._end = tokenizer.eos_token
        self._side = tokenizer.truncation_side
        self._marks = tokenizer.num_special_tokens_to_add(pair=texts > 1)
        marks = map(tokenizer.num_special_tokens_to_add, (False, True))
        self._hides_border = texts > 1 and len(set(marks)) == 1 and not self._has_types
        self._backend.enable_truncation(max_length, direction=self._side)

    def is_empty(self, fields: JsonDict) -> bool:
        return not any(text.strip() for text in fields["texts"])

    def texts_of(self, fields: JsonDict) -> list[str]:
        """As far as the model reads them."""
        texts = list(map(self._shortened, fields["texts"]))
        size = sum(len(text.encode(errors="replace")) + 1 for text in texts)
        if size + self._marks <= self.max_length:  # no token is under a byte
            return texts
        encoding = self.tokenize(texts[0], *filter(None, texts[1:]))
        if not encoding.overflowing:
            return texts
        owners = list(zip(encoding.sequence_ids, encoding.offsets))
        kept = ([span for owner, span in owners if owner == index] for index in range(len(texts)))
        return [text[own[0][0] : own[-1][1]] if own else "" for text, own in zip(texts, kept)]

    def survey(self, fields: JsonDict, notes: Notes) -> None:
        texts, labels = fields["texts"], fields["labels"]
        notes.count("texts", str(inputs_of_texts(texts).whole % misreadings.TEXT_DIGESTS))
        for label in labels:
            notes.count("all_labels", label)
            if misreadings.TOTAL.fullmatch(texts[0].strip()) and as_number(label) is not None:
                notes.count("totals", label)

    def count(self, fields: JsonDict, notes: Notes) -> None:
        if self._hides_border:
            notes.obstacle(
                "this tokenizer puts nothing between the two texts of a pair, not even a space. "
                "Join them in one field, with a mark of your own between them, or use an encoder "
                "such as BERT.",
            )
        for label in fields["labels"]:
            notes.count("labels", label)
        notes.count("labels_a_record", str(len(fields["labels"])))

    def _shortened(self, text: str) -> str:
        most = self.max_length * _CHARACTERS_A_TOKEN
        while len(text) > most:
            part = text[:most] if self._side == "right" else text[-most:]
            if self.tokenize(part).overflowing:
                return part
            most *= 4
        return text

    def _without_end_tokens(self, text: str) -> str:
        """T5 has its end token among its ordinary pieces, and its classifier counts those."""
        if self._parses or not self._end or self._end not in text:
            return text
        own = self.tokenize(text).tokens.count(self._end) - self.tokenize("").tokens.count(
            self._end
        )
        return text.replace(self._end, " ".join(self._end)) if own else text

    def rows(self, fields: JsonDict, notes: Notes, number: int = 0) -> list[LabelledRow]:
        texts = list(map(self._shortened, fields["texts"]))
        first, *second = map(self._without_end_tokens, texts)
        # transformers takes an empty second text for none.
        encoding = self.tokenize(first, *filter(None, second))
        if encoding.overflowing:
            notes.warn(
                f"a text is truncated to {self.max_length} tokens. To keep more, raise the "
                "reader's 'max_length', as far as the model allows."
            )
        if not encoding.ids:
            raise RecordError(f"the text {excerpt(texts[0])} has no token, so it has no label.")
        types = encoding.type_ids if self._has_types else None
        return [LabelledRow(encoding.ids, types, texts, fields["labels"])]
