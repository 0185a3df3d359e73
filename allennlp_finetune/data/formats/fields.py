"""What the formats need to know about the fields that a reader wants."""

from typing import Iterable, Mapping, Optional, Protocol, Sequence

from allennlp.common.util import JsonDict

from allennlp_finetune.data.errors import RecordError
from allennlp_finetune.data.notes import Notes
from allennlp_finetune.data.records import fold


class FieldReader(Protocol):
    #: Whether a column that Hugging Face data sets store as class numbers gives their names.
    takes_class_names: bool

    @property
    def names_fields(self) -> bool:
        """Whether fields are asked for, which plain text does not have."""

    @property
    def first_field(self) -> str:
        """The name that a record which is a bare string is read under."""

    def settings(self) -> dict[str, object]:
        """All that a record depends on, by the reader's keys."""

    def columns(self, available: Sequence[str], optional: bool = True) -> list[str]:
        """Those of a table's columns that its records are read from. Empty if they make none."""

    def may_read(self, name: str) -> bool: ...

    def explain_mismatch(self, available: Iterable[str]) -> str: ...

    def read(self, record: Mapping[str, object], notes: Notes) -> tuple[str, JsonDict]:
        """The name of the record's kind, and its fields under that kind's names."""


def locate(wanted: str, available: Iterable[str]) -> Optional[str]:
    """That name as `available` spells it, in any letter case."""
    matches = [name for name in available if fold(name) == fold(wanted)]
    exact = [name for name in matches if name == wanted]
    if len(exact or matches) > 1:
        raise RecordError(f"several fields are named '{wanted}': {matches}. Rename all but one.")
    return next(iter(exact or matches), None)
