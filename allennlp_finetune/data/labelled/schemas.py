"""Which fields of a record hold the text and its label, or the words and their tags."""

from typing import Iterable, Mapping, Optional, Sequence

from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict

from allennlp_finetune.data.errors import RecordError, excerpt
from allennlp_finetune.data.formats.fields import locate
from allennlp_finetune.data.labelled.values import as_label, as_labels, as_list, refuse_flags
from allennlp_finetune.data.notes import Notes
from allennlp_finetune.data.records import checked_text, fold, is_blank
from allennlp_finetune.registration import suggestion

_LOOKS_LIKE_A_PAIR = {"text_pair", "text2", "text_b", "sentence2", "question2", "hypothesis"}


class LabelledSchema:
    """`names` has the user's name for each field. The last field is the answer."""

    takes_class_names = True
    kind = ""
    _advice = ""

    def __init__(self, names: Mapping[str, str], ignored: Sequence[str]) -> None:
        if len(set(map(fold, names.values()))) < len(names):
            keys = ", ".join(f"'{field}_key' is {name!r}" for field, name in names.items())
            raise ConfigurationError(f"{keys}, but each must name a field of its own.")
        self.names, self._ignored = dict(names), frozenset(map(fold, ignored))
        #: False for a predictor, whose inputs have no answer.
        self.needs_answer = True

    @property
    def names_fields(self) -> bool:
        return self.needs_answer

    @property
    def first_field(self) -> str:
        return next(iter(self.names.values()))

    @property
    def _wanted(self) -> dict[str, str]:
        return dict(list(self.names.items())[: None if self.needs_answer else -1])

    def settings(self) -> dict[str, object]:
        keys = {f"{field}_key": name for field, name in self.names.items()}
        return {**keys, "ignore_fields": sorted(self._ignored)}

    def columns(self, available: Sequence[str], optional: bool = True) -> list[str]:
        found = [locate(name, available) for name in self._wanted.values()]
        return [] if None in found else list(filter(None, found))

    def may_read(self, name: str) -> bool:
        return fold(name) in map(fold, self.names.values())

    def explain_mismatch(self, available: Iterable[str]) -> str:
        found = [str(name) for name in available]
        absent = {f: name for f, name in self._wanted.items() if locate(name, found) is None}
        hint = next(filter(None, (suggestion(name, found) for name in absent.values())), "")
        wanted = " and ".join(f"'{name}'" for name in self._wanted.values())
        keys = " and ".join(f"'{field}_key'" for field in absent or self._wanted)
        return (
            f"expected {wanted}, but the fields are {excerpt(found)}.{hint} Name yours with the "
            f"reader's {keys}. {self._advice}"
        )

    def fields_of(self, values: Mapping[str, object]) -> JsonDict:
        raise NotImplementedError

    def read(self, record: Mapping[str, object], notes: Notes) -> tuple[str, JsonDict]:
        used = self.columns(list(record))
        if not used:
            raise RecordError(self.explain_mismatch(record))
        for name, value in record.items():
            if name not in used and not is_blank(value) and fold(name) not in self._ignored:
                notes.unused(name, looks_meant=False)
                if fold(name) in _LOOKS_LIKE_A_PAIR and self.kind == TextSchema.kind:
                    notes.obstacle(
                        f"the field '{name}' looks like a second text, but is not read. Name it "
                        "in the reader's 'text_pair_key', or list it in 'ignore_fields'."
                    )
        return self.kind, self.fields_of({f: record[name] for f, name in zip(self._wanted, used)})

    def _request_values(self, request: Mapping[str, object]) -> dict[str, object]:
        """By the training data's names or the usual ones. The answer is never read."""
        fields = list(self.names.items())[:-1]
        found = {field: locate(name, request) or locate(field, request) for field, name in fields}
        return {f: request[name] for f, name in found.items() if name and request[name] is not None}

    def read_request(self, request: Mapping[str, object]) -> JsonDict:
        raise NotImplementedError


class TextSchema(LabelledSchema):
    kind = "labelled"
    _advice = "A table needs a first line that names its columns."

    def __init__(
        self,
        names: Mapping[str, str],
        ignored: Sequence[str],
        delimiter: Optional[str],
        is_strict: bool,
    ) -> None:
        super().__init__(names, ignored)
        self._delimiter, self._is_strict = delimiter, is_strict

    def settings(self) -> dict[str, object]:
        return {**super().settings(), "label_delimiter": self._delimiter, "strict": self._is_strict}

    def fields_of(self, values: Mapping[str, object]) -> JsonDict:
        texts = [
            "" if values[field] is None else checked_text(values[field], name)
            for field, name in list(self.names.items())[:-1]
        ]
        if "label" not in values:
            return {"texts": texts, "labels": None}
        name = self.names["label"]
        if self._is_strict:
            refuse_flags(values["label"], name, self._delimiter)
        labels = as_labels(values["label"], name, self._delimiter)
        if labels is None and any(text.strip() for text in texts):
            raise RecordError(f"'{name}' is missing. Give this record its label, or remove it.")
        return {"texts": texts, "labels": labels}

    def read_request(self, request: Mapping[str, object]) -> JsonDict:
        values, fields = self._request_values(request), list(self.names)[:-1]
        if len(values) < len(fields):
            spellings = (dict.fromkeys([self.names[field], field]) for field in fields)
            wanted = ", and ".join(" or ".join(map(repr, names)) for names in spellings)
            raise RecordError(
                f"An input needs {wanted}, but this one has {excerpt(list(request))}."
            )
        if "text_pair" not in fields and request.get("text_pair"):
            raise RecordError("This input has a 'text_pair', but the model learned single texts.")
        return self.fields_of(values)


class WordSchema(LabelledSchema):
    kind = "tagged"
    _advice = "For a word on each line, set 'format' to \"conll\", with the file's 'delimiter'."

    def columns(self, available: Sequence[str], optional: bool = True) -> list[str]:
        text = None if self.needs_answer else locate("text", available)
        return super().columns(available) or ([text] if text else [])

    def may_read(self, name: str) -> bool:
        return super().may_read(name) or (not self.needs_answer and fold(name) == "text")

    def read(self, record: Mapping[str, object], notes: Notes) -> tuple[str, JsonDict]:
        if self.needs_answer or not self.columns(list(record)):
            return super().read(record, notes)
        return self.kind, self.read_request(record)

    def _items(self, value: object, field: str, is_listed: bool = True) -> list[object]:
        name = self.names[field]
        items = as_list(value, name) if is_listed or not isinstance(value, str) else None
        if items is not None:
            return items
        return [] if value is None else list(checked_text(value, name).split())

    def fields_of(self, values: Mapping[str, object]) -> JsonDict:
        names = self.names
        # "[ 1 ]" is three words, beside tags that only spaces part.
        is_listed = as_list(values.get("tags") or [], names["tags"]) is not None
        items = self._items(values["tokens"], "tokens", is_listed)
        words = [checked_text(item, names["tokens"]) for item in items]
        if "tags" not in values:
            return {"tokens": words, "tags": None}
        tags = [as_label(item, names["tags"]) for item in self._items(values["tags"], "tags")]
        if len(tags) != len(words):
            raise RecordError(
                f"'{names['tokens']}' has {len(words)} words and '{names['tags']}' has "
                f"{len(tags)} tags. Give each word one tag."
            )
        if "" in tags:
            word = excerpt(words[tags.index("")])
            raise RecordError(f"the tag of the word {word} is missing. Give each word one tag.")
        return {"tokens": words, "tags": tags}

    def read_request(self, request: Mapping[str, object]) -> JsonDict:
        """`tokens`, or else a `text` whose words are yet to be found."""
        values, name = self._request_values(request), locate("text", request)
        is_raw = name is not None and isinstance(request[name], str)
        if values and not (is_raw and values["tokens"] is request[str(name)]):
            return self.fields_of(values)
        if name is None or request[name] is None:
            wanted = " or ".join(map(repr, dict.fromkeys(["text", "tokens", self.first_field])))
            raise RecordError(
                f"An input needs {wanted}, but this one has {excerpt(list(request))}."
            )
        return {"text": checked_text(request[name], name)}
