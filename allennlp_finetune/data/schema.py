"""Decides which of a record's fields are read, for training and for the predictor alike."""

import dataclasses
from dataclasses import dataclass
from typing import Iterable, Mapping, NamedTuple, Optional, Sequence

from allennlp.common.checks import ConfigurationError

from allennlp_finetune.data.chat.messages import MessageReader
from allennlp_finetune.data.conventions import COMPLETION, CONVENTIONS, Convention, Reading, Values
from allennlp_finetune.data.errors import RecordError, excerpt
from allennlp_finetune.data.notes import Notes
from allennlp_finetune.data.prompt_template import PromptTemplate
from allennlp_finetune.data.records import as_flag, fold, is_blank, unpacked
from allennlp_finetune.registration import suggestion

_VERDICTS = ("label", "kto_tag")
_PREFERENCES = ("chosen", "rejected")
_KNOWN = {name for one in CONVENTIONS for name in one.required + one.optional}
_MEANT_FOR_TRAINING = (_KNOWN - {"text"}) | {
    *_PREFERENCES,
    *"question context system_prompt answer response target reasoning reasoning_content".split(),
    *"thinking weight".split(),
}
_MOST_NAME_SETS_KEPT = 64


@dataclass(frozen=True)
class FieldNames:
    """The names that the user gave. A field with none goes by its own."""

    text: Optional[str] = None
    prompt: Optional[str] = None
    completion: Optional[str] = None
    messages: Optional[str] = None

    def name_of(self, field: str) -> str:
        return getattr(self, field, None) or field

    def locate(self, field: str, available: Iterable[str]) -> Optional[str]:
        """The name that this field has among `available`, in any letter case."""
        wanted = self.name_of(field)
        matches = [name for name in available if fold(name) == fold(wanted)]
        exact = [name for name in matches if name == wanted]
        if len(exact or matches) > 1:
            raise RecordError(
                f"several fields are named '{wanted}': {matches}. Rename all but one."
            )
        return next(iter(exact or matches), None)


class _Match(NamedTuple):
    convention: Convention
    #: The record's own name for each field that it has.
    names: dict[str, str]


class Schema:
    def __init__(
        self,
        names: FieldNames,
        prompt_template: Optional[str] = None,
        ignored: Sequence[str] = (),
        has_chat_template: bool = False,
    ) -> None:
        self.names = names
        if prompt_template is not None and (names.text or names.prompt or names.messages):
            raise ConfigurationError(
                "'prompt_template' makes the prompt, so 'text_key', 'prompt_key' and "
                "'messages_key' have no use beside it. Keep only 'completion_key'."
            )
        self._template = None if prompt_template is None else PromptTemplate(prompt_template)
        self._template_fields = (
            {fold(f) for f in self._template.fields} if self._template else set()
        )
        self._ignored = frozenset(map(fold, ignored))
        self._has_chat_template = has_chat_template
        self._messages = MessageReader(self._ignored)
        self._matches: dict[tuple[str, ...], list[_Match]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_matches": {}}

    def settings(self) -> dict[str, object]:
        """All that a record depends on, by the reader's keys."""
        keys = {f"{field}_key": name for field, name in dataclasses.asdict(self.names).items()}
        source = self._template and self._template.source
        return {**keys, "prompt_template": source, "ignore_fields": sorted(self._ignored)}

    @property
    def names_fields(self) -> bool:
        """Whether the user's keys ask for fields, which plain text does not have."""
        is_plain = self.names in (FieldNames(), FieldNames(text="text"))
        return self._template is not None or not is_plain

    def _chosen(self) -> list[Convention]:
        """A key that the user set says which convention is meant."""
        if self._template is not None:
            return [COMPLETION]
        return [one for one in CONVENTIONS if any(getattr(self.names, f, 0) for f in one.required)]

    def _match(
        self, convention: Convention, available: Sequence[str], is_request: bool = False
    ) -> Optional[_Match]:
        available = [name for name in available if fold(name) not in self._ignored]
        made = ["prompt"] * (self._template is not None)
        needed = [field for field in convention.required if field not in made]
        found = {field: self.names.locate(field, available) for field in needed}
        if any(found[f] is None for f in needed if not (is_request and f == convention.answer)):
            return None
        found.update({field: self.names.locate(field, available) for field in convention.optional})
        return _Match(convention, {field: name for field, name in found.items() if name})

    def _all_matches(self, available: tuple[str, ...]) -> list[_Match]:
        if available not in self._matches:
            if len(self._matches) >= _MOST_NAME_SETS_KEPT:
                self._matches.clear()
            found = (self._match(one, available) for one in self._chosen() or CONVENTIONS)
            self._matches[available] = [match for match in found if match]
        return self._matches[available]

    def columns(self, available: Sequence[str]) -> list[str]:
        """Those of a table's columns that its records are read from. Empty if they make none."""
        for match in self._all_matches(tuple(available)):
            return [*match.names.values(), *filter(self._is_in_template, available)]
        return []

    def _is_in_template(self, name: str) -> bool:
        return fold(name) in self._template_fields

    def may_read(self, name: str) -> bool:
        known = {*_KNOWN, *_VERDICTS, *_PREFERENCES, *map(fold, vars(self.names).values())}
        return fold(name) in known or self._is_in_template(name)

    def explain_mismatch(self, available: Iterable[str]) -> str:
        found = [str(name) for name in available]
        if {*_PREFERENCES} <= set(map(fold, found)) and not self._chosen():
            return _preference_data("it has 'chosen' and 'rejected'", _USE_CHOSEN)
        usual = self._chosen() or [CONVENTIONS[index] for index in (2, 1, 0, 3, 5)]
        wanted = [[self.names.name_of(field) for field in one.required] for one in usual]
        wanted = [names[1:] if self._template else names for names in wanted]
        options = [" with ".join(f"'{name}'" for name in names) for names in wanted]
        absent = [name for names in wanted for name in names if name not in found]
        hint = next(filter(None, (suggestion(name, found) for name in absent)), "")
        return (
            f"expected {', or '.join(options)}, but the fields are {excerpt(found)}.{hint} "
            "Name yours with the reader's 'text_key', 'messages_key', or 'prompt_key' and "
            "'completion_key'. 'prompt_template' makes one prompt of several fields."
        )

    def _read(self, match: _Match, record: Mapping[str, object]) -> Reading:
        values = {field: record[name] for field, name in match.names.items()}
        names = match.names
        if self._template is not None:
            values["prompt"], names = self._template.render(record), {**names, "prompt": "prompt"}
        return match.convention.read(Values(values, names, self._messages, self._has_chat_template))

    def read(self, record: Mapping[str, object], notes: Notes) -> Reading:
        """A record with nothing in it is read as an empty one, to be counted and skipped."""
        matches = self._all_matches(tuple(record))
        if not matches:
            raise RecordError(self.explain_mismatch(record))
        # A table that mixes kinds leaves empty the columns that a row does not use.
        filled = (
            match
            for match in matches
            if not all(
                is_blank(record.get(match.names.get(f, ""))) for f in match.convention.required
            )
        )
        match = next(filled, matches[0])
        kind, fields = self._read(match, record)
        unread = match.convention.for_chats if kind != "chat" else ()
        used = [name for field, name in match.names.items() if field not in unread]
        unused = {
            fold(name): name
            for name, value in record.items()
            if name not in used and not is_blank(value) and not self._is_in_template(name)
        }
        unused = {folded: name for folded, name in unused.items() if folded not in self._ignored}
        if kind != "text":
            self._refuse_preferences(
                {key: record[name] for key, name in unused.items()}, used, record
            )
        for folded, name in unused.items():
            is_verdict = folded in _VERDICTS and kind != "text" and as_flag(record[name]) is False
            notes.unused(name, folded in _MEANT_FOR_TRAINING or is_verdict)
        if self._template is not None:
            for name in self._template_fields - set(map(fold, record)):
                notes.warn(f"'prompt_template' asks for '{name}', which is not among the fields.")
        return kind, fields

    def _refuse_preferences(
        self, unused: Mapping[str, object], used: list[str], record: Mapping[str, object]
    ) -> None:
        for name in _VERDICTS:
            if name in unused and isinstance(unused[name], (bool, str)):
                if fold(unused[name]) == "false":
                    fix = "Remove such rows. If the field means something else, list it in "
                    raise RecordError(
                        _preference_data(f"'{name}' is false", fix + "'ignore_fields'.")
                    )
        if all(name in unused for name in _PREFERENCES) and not self._chosen():
            # Some data sets repeat the chosen answer in the field that is read.
            if all(unpacked(record[name]) != unpacked(unused["chosen"]) for name in used):
                raise RecordError(_preference_data("it has 'chosen' and 'rejected'", _USE_CHOSEN))

    def read_request(self, request: Mapping[str, object]) -> Reading:
        """As in training, but the answer may be absent, and the usual field names work too."""
        record = {name: value for name, value in request.items() if value is not None}
        for field, name in vars(self.names).items():
            if name and field in record and self.names.locate(field, record) is None:
                record[name] = record[field]
        if self._template is None or any(map(self._is_in_template, request)):
            for convention in self._chosen() or CONVENTIONS:
                if match := self._match(convention, list(record), is_request=True):
                    return self._read(match, {**request, **record})
        if self._chosen():
            usual = Schema(FieldNames(), None, list(self._ignored), self._has_chat_template)
            if any(usual._match(one, list(record), is_request=True) for one in CONVENTIONS):
                return usual.read_request(record)
        own = self._template.fields if self._template else filter(None, vars(self.names).values())
        raise RecordError(
            "An input needs 'text', 'prompt' or 'messages', or the training data's own fields"
            f"{''.join(f', such as {name!r}' for name in list(own)[:1])}, but this one has "
            f"{list(request)}."
        )


_USE_CHOSEN = (
    "To learn the chosen answers alone, set the reader's 'completion_key' (or 'messages_key', if "
    'each is a whole chat) to "chosen".'
)


def _preference_data(sign: str, fix: str) -> str:
    return f"this is preference data ({sign}), and only examples to imitate can be learned. {fix}"
