"""A prompt, and the completion that is learned after it."""

from typing import Iterable, Iterator, Optional

from allennlp.common.util import JsonDict

from allennlp_finetune.data.documents import DocumentEncoder, Encoded, Piece
from allennlp_finetune.data.kinds.base import RowOptions
from allennlp_finetune.data.kinds.framing import Framing, note_spelled_tokens
from allennlp_finetune.data.notes import Notes
from allennlp_finetune.data.packing import Documents, Layout, Records
from allennlp_finetune.data.records import Record


class PromptFields:
    """What a prompt and its completion are to any model."""

    name = "prompt"
    fields: tuple[str, ...] = ("prompt", "completion")
    stays_whole = True

    def is_empty(self, fields: JsonDict) -> bool:
        return not fields.get("completion", "").strip()

    def question(self, fields: JsonDict) -> Optional[JsonDict]:
        return {name: value for name, value in fields.items() if name != "completion"}

    def answer(self, fields: JsonDict) -> Optional[str]:
        return fields.get("completion")


class CompletionKind(PromptFields):
    def __init__(self, framing: Framing) -> None:
        self._framing = framing
        opening, closing = framing.opening, framing.closing
        # The joined text is tokenized, so a token may span the prompt's end.
        self._encoder = DocumentEncoder(
            framing.text, [~t for t in opening], closing, (opening, closing), learns_straddlers=True
        )

    def describe(self) -> list[object]:
        return [self._encoder.own_frame]

    def _pieces(self, records: Iterable[Record], notes: Notes) -> Iterator[Piece]:
        for line, _, fields in records:
            self._framing.require_causal(self.name)
            prompt = self._framing.without_outer_space(fields["prompt"], end=False)
            text = prompt + self._framing.without_outer_space(fields["completion"], start=False)
            note_spelled_tokens(text, self._framing.text, notes)
            yield from self._encoder.cut(Piece(text, True, line, [(len(prompt), len(text))]))

    def encode(self, records: Iterable[Record], notes: Notes) -> Iterator[Encoded]:
        return self._encoder.encode(self._pieces(records, notes))

    def layout(self, documents: Documents, options: RowOptions) -> Layout:
        return Records(documents, options.max_length, bool(options.packing))

    def prompt_ids(self, fields: JsonDict) -> list[int]:
        prompt = self._framing.without_outer_space(fields["prompt"], end=False)
        tokens = self._encoder.encode_batch([Piece(prompt, True, None, [])]).tokens
        return (~tokens).tolist() or self.end_ids()  # an empty prompt starts a new document

    def end_ids(self) -> list[int]:
        return self._framing.closing
