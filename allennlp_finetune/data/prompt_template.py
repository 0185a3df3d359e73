"""The reader's `prompt_template`: Jinja over a record's fields."""

import functools
import re
from typing import Mapping

import jinja2
import jinja2.meta
from allennlp.common.checks import ConfigurationError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from allennlp_finetune.data.errors import RecordError, excerpt
from allennlp_finetune.data.records import checked_text, fold, is_blank
from allennlp_finetune.registration import require, suggestion

# Holds every field, for names that are no Jinja identifier.
_WHOLE_RECORD = "record"


class _Missing(jinja2.StrictUndefined):
    """A field that a record lacks is false in an `if`, as an empty one is. Any other use fails."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


_JINJA = ImmutableSandboxedEnvironment(undefined=_Missing, keep_trailing_newline=True)
# A compiled template cannot be pickled for a loader's process, so the reader holds only its text.
_compiled = functools.lru_cache(maxsize=8)(_JINJA.from_string)


class PromptTemplate:
    def __init__(self, source: str) -> None:
        self.source = source
        try:
            _compiled(source)
            self.variables = sorted(jinja2.meta.find_undeclared_variables(_JINJA.parse(source)))
        except jinja2.TemplateError as error:
            raise ConfigurationError(
                f"'prompt_template' is {source!r}, which is not valid Jinja: {error}"
            ) from None
        example = 'Jinja that uses a field, such as "summarize: {{ article }}"'
        require(bool(self.variables), "prompt_template", source, example)
        lookups = re.findall(rf"""{_WHOLE_RECORD}(?:\[["'](.*?)["']\]|\.(\w+))""", source)
        looked_up = ["".join(groups) for groups in lookups]
        #: The fields that it reads.
        self.fields = [v for v in self.variables if v != _WHOLE_RECORD or not lookups] + looked_up

    def render(self, record: Mapping[str, object]) -> str:
        values = {fold(name): "" if is_blank(v) else v for name, v in record.items()}
        named = {name: values[fold(name)] for name in self.fields if fold(name) in values}
        named.update({name: record[name] for name in named if not is_blank(record.get(name))})
        try:
            prompt = _compiled(self.source).render({_WHOLE_RECORD: named, **named})
        except Exception as error:  # a template is a program, and may raise anything
            absent = [name for name in self.fields if name not in named]
            hint = next(filter(None, (suggestion(name, record) for name in absent)), "")
            raise RecordError(
                f"'prompt_template' fails on this record ({error}), whose fields are "
                f"{excerpt(list(record))}.{hint}"
            ) from error
        return checked_text(prompt, "prompt_template")
