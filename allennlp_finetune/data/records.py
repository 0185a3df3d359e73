"""A record is a text, a prompt with its completion, or a chat, whatever file it came from."""

import json
from dataclasses import dataclass
from typing import Any, Iterable, Mapping, NamedTuple, Optional

from allennlp_finetune.data.errors import excerpt
from allennlp_finetune.registration import suggestion

_FIELDS_OF_KIND = {"chat": ("messages",), "prompt": ("prompt", "completion"), "text": ("text",)}
_BESIDE_MESSAGES = ("tools", "system")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ROLE_SYNONYMS = {"human": "user", "gpt": "assistant"}


class RecordError(ValueError):
    """A fault inside one record. Whoever knows its file and line adds them."""


class Record(NamedTuple):
    line: int
    kind: str
    #: A text (or, for a whole file, an iterator of its blocks), (prompt, completion), or messages.
    content: Any
    #: The tools that a chat may call, for its template to describe.
    tools: Any = None


def fold(name: Any) -> str:
    return str(name).strip().casefold()


@dataclass(frozen=True)
class FieldNames:
    """The names that the user gave. A field with none goes by its own."""

    text: Optional[str] = None
    prompt: Optional[str] = None
    completion: Optional[str] = None
    messages: Optional[str] = None

    def name_of(self, field: str) -> str:
        return getattr(self, field, None) or field

    def wanted_kinds(self) -> list[str]:
        """A key that the user set says which kind is meant. Else the richest one present wins."""
        named = [
            k for k, fields in _FIELDS_OF_KIND.items() if any(getattr(self, f) for f in fields)
        ]
        return named or list(_FIELDS_OF_KIND)

    def locate(self, field: str, available: Iterable[Any]) -> Optional[Any]:
        """The name that this field has among `available`, in any letter case."""
        wanted = self.name_of(field)
        matches = [name for name in available if fold(name) == fold(wanted)]
        exact = [name for name in matches if name == wanted]
        if len(exact or matches) > 1:
            raise RecordError(
                f"several fields are named '{wanted}': {matches}. Rename all but one."
            )
        return (exact or matches or [None])[0]

    def match(self, available: Iterable[Any]) -> Optional[tuple[str, list[Any]]]:
        """The kind of record that these field names make, and the names that it uses."""
        available = list(available)
        for kind in self.wanted_kinds():
            names = [self.locate(field, available) for field in _FIELDS_OF_KIND[kind]]
            if None not in names:
                extras = [self.locate(f, available) for f in _BESIDE_MESSAGES if kind == "chat"]
                return kind, names + [name for name in extras if name is not None]
        return None

    def explain_mismatch(self, available: Iterable[Any]) -> str:
        found = [str(name) for name in available]
        fields = [_FIELDS_OF_KIND[kind] for kind in reversed(self.wanted_kinds())]
        options = [" with ".join(f"'{self.name_of(field)}'" for field in fs) for fs in fields]
        absent = [self.name_of(f) for fs in fields for f in fs if self.name_of(f) not in found]
        hint = next(filter(None, (suggestion(name, found) for name in absent)), "")
        return (
            f"expected {', or '.join(options)}, but the fields are {excerpt(found)}.{hint} "
            "Name yours with the reader's 'text_key', 'prompt_key' and 'completion_key', or "
            "'messages_key'."
        )


def checked_text(value: Any, name: Any) -> str:
    if type(value) in (int, float):  # a spreadsheet or JSON writer took "42" for a number
        return str(value)
    if not isinstance(value, str):
        raise RecordError(f"'{name}' is {excerpt(value)}, but must be a string.")
    if not value.isascii():
        try:
            value.encode("utf-8")
        except UnicodeEncodeError as error:
            raise RecordError(
                f"'{name}' has half of a surrogate pair, {value[error.start]!a}. Remove it."
            ) from None
    return value


def _checked_message(message: Any, place: str) -> dict[str, Any]:
    example = '{"role": "user", "content": "..."}'
    if not isinstance(message, Mapping):
        raise RecordError(f"{place} is {excerpt(message)}, but must look like {example}.")
    fields = {fold(key): value for key, value in message.items() if value is not None}
    if "from" in fields and "role" not in fields:  # the ShareGPT layout
        fields = {"role": fields.pop("from"), "content": fields.pop("value", None), **fields}
    role = _ROLE_SYNONYMS.get(fold(fields.get("role")), fold(fields.get("role")))
    if role not in _ROLES:
        raise RecordError(
            f"{place} has the role {excerpt(fields.get('role'))}.{suggestion(role, _ROLES)} "
            f"A message looks like {example}, with one of the roles {', '.join(_ROLES)}."
        )
    content = fields.get("content", "" if fields.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(p, Mapping) and "text" in p for p in content):
        content = "".join(checked_text(part["text"], f"{place}.content") for part in content)
    return {**fields, "role": role, "content": checked_text(content, f"{place}.content")}


def _checked_list(value: Any, name: Any) -> list[Any]:
    if isinstance(value, str):  # a table holds it as JSON in a cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            pass
    if not isinstance(value, list):
        raise RecordError(f"'{name}' is {excerpt(value)}, but must be a JSON list.")
    return value


def checked_messages(value: Any, name: Any) -> list[dict[str, Any]]:
    value = _checked_list(value, name)
    return [_checked_message(message, f"{name}[{i}]") for i, message in enumerate(value)]


def make_record(line: int, kind: str, names: list[Any], values: list[Any]) -> Record:
    """A null or empty value gives an empty record, which is counted and skipped later."""
    if kind == "chat":
        messages = checked_messages(values[0] or [], names[0])
        beside = {fold(name): value for name, value in zip(names[1:], values[1:]) if value}
        if "system" in beside and messages and messages[0]["role"] != "system":
            messages.insert(
                0, {"role": "system", "content": checked_text(beside["system"], "system")}
            )
        return Record(line, kind, messages, _checked_list(beside.get("tools", []), "tools") or None)
    texts = [checked_text("" if v is None else v, name) for v, name in zip(values, names)]
    return Record(line, kind, texts[0] if kind == "text" else tuple(texts))
