"""Turns records into documents: token ids, each marked as a target or not.

A document is one int32 array. A target is stored as its id, and any other token as ~id.
"""

import itertools
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Iterable, Iterator, NamedTuple, Optional

import numpy as np
from allennlp.common.checks import ConfigurationError

from allennlp_finetune.data.chat import ChatEncoder
from allennlp_finetune.data.records import Record, RecordError
from allennlp_finetune.data.tokenizing import PIECE_CHARACTERS, TextEncoder, overlaps
from allennlp_finetune.modeling.objectives import OBJECTIVES

_BATCH_CHARACTERS = 2**19
_BATCH_PIECES = 4096

#: (text, whether it starts its document, the record's line if it ends it)
_Piece = tuple[str, bool, Optional[int]]


class Encoded(NamedTuple):
    """A stretch of the token stream, and the documents that end in it."""

    tokens: np.ndarray
    #: For each of those documents, where it ends in `tokens` and the line that it came from.
    ends: list[int]
    lines: list[int]


def split_marks(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(ids, is_target)."""
    is_target = tokens >= 0
    return np.where(is_target, tokens, ~tokens), is_target


def _next_batch(pieces: Iterator[_Piece]) -> list[_Piece]:
    batch, size = [], 0
    for piece in itertools.islice(pieces, _BATCH_PIECES):
        batch.append(piece)
        size += len(piece[0])
        if size >= _BATCH_CHARACTERS:
            break
    return batch


def _special_frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    sample = tokenizer("a", return_special_tokens_mask=True)
    ids, is_special = sample["input_ids"], sample["special_tokens_mask"]
    if 0 not in is_special:
        return [], []
    return ids[: is_special.index(0)], ids[len(ids) - is_special[::-1].index(0) :]


class DocumentEncoder:
    def __init__(
        self, tokenizer: Any, objective: str, parse_special_tokens: bool, packs_text: bool
    ) -> None:
        self.objective = OBJECTIVES[objective]
        self.text = TextEncoder(tokenizer, parse_special_tokens)
        self.chat = ChatEncoder(tokenizer, self.text)
        self._template = getattr(tokenizer, "chat_template", None)
        self._named_tokens = {k: str(v) for k, v in tokenizer.special_tokens_map.items()}
        opening, closing = _special_frame(tokenizer)
        self.opening = [~token for token in opening]
        if self.objective.frames_rows:
            # Rows get the opening and closing tokens; in the stream a separator parts documents.
            self.closing = [~token for token in closing]
            self._before_text, self._after_text = [], self.closing[-1:]
            return
        end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if end is None:
            raise ConfigurationError(
                f"The tokenizer of {tokenizer.name_or_path!r} has no token to end a document "
                "with. Save it again with an eos_token."
            )
        self.closing = self._after_text = [end]
        # OPT opens a text with its EOS, which in a stream the document before has supplied.
        self._before_text = [] if packs_text and opening == [end] else self.opening

    def describe(self) -> list[Any]:
        """All that the tokens depend on, beside the data."""
        frames = [self.opening, self._before_text, self._after_text, self._named_tokens]
        return [self.text.fingerprint(), self.objective.name, self._template, frames]

    def _text_pieces(self, records: Iterable[Record]) -> Iterator[_Piece]:
        for line, _, content, _ in records:
            if isinstance(content, str) and len(content) <= 2 * PIECE_CHARACTERS:
                yield content, True, line
                continue
            pieces = self.text.pieces([content] if isinstance(content, str) else content)
            piece, is_first = next(pieces), True
            for following in pieces:
                yield piece, is_first, None
                piece, is_first = following, False
            yield piece, is_first, line

    def _encode_pieces(self, batch: list[_Piece]) -> Encoded:
        stream: list[int] = []
        ends, lines = [], []
        for (_, is_first, line), ids in zip(batch, self.text.encode([p[0] for p in batch])):
            if is_first:
                stream += self._before_text
            stream += ids
            if line is not None:
                stream += self._after_text
                ends.append(len(stream))
                lines.append(line)
        tokens = np.fromiter(stream, dtype=np.int32, count=len(stream))
        if self.objective.frames_rows:
            is_special = np.isin(tokens, list(self.text.special_ids.values()))
            tokens[is_special] = ~tokens[is_special]
        return Encoded(tokens, ends, lines)

    def encode_texts(self, records: Iterable[Record]) -> Iterator[Encoded]:
        """Two batches at a time, so that the tokenizer is busy while Python handles the other."""
        pieces = self._text_pieces(records)
        self.text.encode([])  # builds the tokenizer, once
        with ThreadPoolExecutor(2) as threads:
            pending: deque[Future[Encoded]] = deque()
            while batch := _next_batch(pieces):
                pending.append(threads.submit(self._encode_pieces, batch))
                if len(pending) > 2:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def check_kind(self, record: Record) -> None:
        if record.kind != "text" and not self.objective.is_autoregressive:
            raise RecordError(
                f"this is a {record.kind} record, which needs a causal model, but the objective "
                "is 'masked'. Use a causal model, or name a field of plain text in 'text_key'."
            )

    def encode_prompts(self, records: list[Record]) -> list[np.ndarray]:
        """The joined text is tokenised, since a token may span the prompt's end."""
        joined = ["".join(record.content) for record in records]
        documents = []
        for record, text, (ids, offsets) in zip(
            records, joined, self.text.encode_with_offsets(joined)
        ):
            is_target = overlaps(offsets, [(len(record.content[0]), len(text))])
            # A completion that already ends in a parsed EOS gets no second one.
            closing = [] if ids[-1:] == self.closing else self.closing
            marked = np.where(is_target, ids, np.invert(np.array(ids, dtype=np.int64)))
            documents.append(np.concatenate([self.opening, marked, closing]).astype(np.int32))
        return documents

    def encode_chat(self, record: Record) -> np.ndarray:
        ids, offsets, spans = self.chat.encode(record.content, record.tools)
        tokens = np.array(ids, dtype=np.int32)
        return np.where(overlaps(offsets, spans), tokens, ~tokens)

    def prompt_ids(self, prompt: str) -> list[int]:
        ids = [~token for token in self.opening] + self.text.encode([prompt])[0]
        return ids or self.closing  # an empty prompt starts a new document
