"""What the reader needs of a kind of record."""

from dataclasses import dataclass
from typing import Iterable, Iterator, Optional, Protocol

from allennlp.common.util import JsonDict

from allennlp_finetune.data.documents import Encoded
from allennlp_finetune.data.notes import Notes
from allennlp_finetune.data.packing import Documents, Layout
from allennlp_finetune.data.records import Record
from allennlp_finetune.data.repeats import Inputs


@dataclass(frozen=True)
class RowOptions:
    max_length: int
    stride: int
    #: None is the kind's own default.
    packing: Optional[bool]
    bos_every_row: bool
    #: Of a decoder that has an encoder beside it. `max_length` then bounds the prompt alone.
    max_target_length: int = 0


class RecordEncoder(Protocol):
    """How a record becomes documents in the token cache."""

    name: str
    #: Whether a record is kept within one row. Kinds that agree in this can share a data path.
    stays_whole: bool

    def describe(self) -> list[object]:
        """All that its tokens depend on, beside the data and the tokenizer."""

    def is_empty(self, fields: JsonDict) -> bool: ...

    def inputs(self, fields: JsonDict) -> Optional[Inputs]:
        """What it puts to the model, by which its repeats are known."""

    def encode(self, records: Iterable[Record], notes: Notes) -> Iterator[Encoded]:
        """A record gives one document or several. A `RecordError` is about the latest record."""


class RecordKind(RecordEncoder, Protocol):
    """A language model's record: its fields, and how its documents become named sequences."""

    #: The fields that make a record of this kind. A request may lack all but the first.
    fields: tuple[str, ...]

    def layout(self, documents: Documents, options: RowOptions) -> Layout:
        """The rows, each of which gives the model's inputs by name."""

    def question(self, fields: JsonDict) -> Optional[JsonDict]:
        """The record less its answer, for a model to go on from. None if the kind has no answer."""

    def answer(self, fields: JsonDict) -> Optional[str]:
        """The text that `question` leaves out, if there is any."""

    def prompt_ids(self, fields: JsonDict) -> list[int]:
        """The tokens that stand before the answer in training."""

    def end_ids(self) -> list[int]:
        """The tokens that training teaches the model to end an answer with."""
