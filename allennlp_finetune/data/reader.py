"""The `transformer_lm` dataset reader."""

from pathlib import Path
from typing import Any, Iterator, Optional

import numpy as np
from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.data import DatasetReader, Instance
from allennlp.data.fields import TensorField

from allennlp_finetune.data import cache, summary
from allennlp_finetune.data.cached_reader import CachedReader, checked_names
from allennlp_finetune.data.corpus import Corpus, Selection
from allennlp_finetune.data.documents import split_marks
from allennlp_finetune.data.errors import RecordError, data_error
from allennlp_finetune.data.files import DataPath
from allennlp_finetune.data.formats import FormatOptions
from allennlp_finetune.data.kinds import (
    ChatKind,
    CompletionKind,
    RecordKind,
    TextKind,
)
from allennlp_finetune.data.kinds.choosing import Keys, choose_kinds
from allennlp_finetune.data.notes import Notes
from allennlp_finetune.data.packing import InMemory, Layout, Row
from allennlp_finetune.data.records import Record
from allennlp_finetune.data.schema import FieldNames, Schema
from allennlp_finetune.data.unknown import UnknownTokens
from allennlp_finetune.hub import HubOptions, find_origin
from allennlp_finetune.modeling.generation_config import Answer
from allennlp_finetune.pretrained import (
    TokenizerSource,
    find_objective,
    load_config,
    position_limit,
)
from allennlp_finetune.registration import register, require
from allennlp_finetune.snapshot import Snapshot

LONGEST_DEFAULT_ROW = 1024


@register(DatasetReader, "transformer_lm")
class TransformerLanguageModelReader(CachedReader[Layout]):
    """Reads text, prompts and chats into rows for the `transformer_lm` model."""

    _schema: Schema

    def __init__(
        self,
        model_name: str,
        objective: Optional[str] = None,
        max_length: Optional[int] = None,
        document: str = "line",
        packing: Optional[bool] = None,
        stride: Optional[int] = None,
        text_key: Optional[str] = None,
        prompt_key: Optional[str] = None,
        completion_key: Optional[str] = None,
        messages_key: Optional[str] = None,
        chat_template: Optional[str] = None,
        parse_special_tokens: bool = False,
        format: Optional[str] = None,
        encoding: Optional[str] = None,
        delimiter: Optional[str] = None,
        quoting: bool = True,
        cache_directory: Any = None,
        validation_fraction: Optional[float] = None,
        tokenizer_name: Optional[str] = None,
        added_tokens: Any = None,
        max_instances: Optional[int] = None,
        serialization_dir: Optional[str] = None,
        prompt_template: Optional[str] = None,
        chat_template_kwargs: Any = None,
        ignore_fields: Any = None,
        header_line: Optional[int] = None,
        bos_every_row: bool = False,
        allow_overlap: bool = False,
        cache_limit_gb: float = 20.0,
        revision: Optional[str] = None,
        trust_remote_code: bool = False,
        max_target_length: Optional[int] = None,
    ) -> None:
        super().__init__(max_instances, True, True, serialization_dir)
        self._options = FormatOptions(document, format, encoding, delimiter, quoting, header_line)
        self._set_up(cache_directory, cache_limit_gb, validation_fraction, allow_overlap)
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        example = "an object, such as { enable_thinking: false }"
        require(isinstance(variables, dict), "chat_template_kwargs", variables, example)
        ignored = checked_names("ignore_fields", ignore_fields)

        hub = HubOptions(revision, trust_remote_code)
        source = TokenizerSource.from_keys(model_name, tokenizer_name, added_tokens, hub)
        snapshot = Snapshot.find(serialization_dir, source)
        if snapshot is not None and objective in (None, snapshot.objective):
            self.tokenizer, self.objective = (
                snapshot.tokenizer(trust_remote_code),
                snapshot.objective,
            )
            limit = snapshot.position_limit
        else:
            origin = find_origin(model_name, hub)
            config = load_config(origin.name, None, origin.hub)
            self.tokenizer, self.objective = source.load(), find_objective(config, objective)
            limit = position_limit(config)
        self.chat_template = chat_template
        if chat_template is not None:
            require("{" in chat_template, "chat_template", chat_template, "a Jinja template's text")
            self.tokenizer.chat_template = chat_template
        template = getattr(self.tokenizer, "chat_template", None)
        #: The keys that decide what a model sees before an answer.
        self.prompt_settings = {
            "chat_template": template,
            "chat_template_kwargs": variables,
            "prompt_template": prompt_template,
        }
        names = FieldNames(text_key, prompt_key, completion_key, messages_key)
        flags = bool(template), self.defaults.learns_empty_answers
        self._schema = Schema(names, prompt_template, ignored, *flags)
        default_length = min(limit or LONGEST_DEFAULT_ROW, LONGEST_DEFAULT_ROW)
        self.max_length = default_length if max_length is None else max_length
        lengths = self.max_length, max_target_length, stride
        framing = packing, bos_every_row, parse_special_tokens
        keys = Keys(self.objective, *lengths, *framing, variables, self.defaults)
        kinds, self._text, self._rows = choose_kinds(self.tokenizer, keys, default_length)
        self._kinds = {kind.name: kind for kind in kinds}
        self.max_target_length = self._rows.max_target_length or None

    def _corpus(self, selection: Selection) -> Corpus:
        unknown = UnknownTokens(self.tokenizer)
        return Corpus(selection, self._options, self._schema, self._kinds, unknown)

    def _tokenizer_settings(self) -> list[object]:
        return [self._text.fingerprint(), self.objective]

    def _layout_of(self, data_path: DataPath, store: cache.TokenStore) -> Layout:
        kind = self._kinds[store.summary["kinds"][0]]
        if kind.stays_whole and self._rows.stride < self.max_length:
            raise data_error(
                data_path,
                None,
                f"'stride' is {self._rows.stride}, but it slides over plain text only, and these "
                f"are {kind.name} records. Remove the key.",
            )
        return kind.layout(store, self._rows)

    def _report(
        self, data_path: DataPath, files: list[Path], store: cache.TokenStore, layout: Layout
    ) -> None:
        summary.report(data_path, files, store, layout, self.max_length)

    def kinds_in(self, data_path: DataPath) -> list[str]:
        return self._open(data_path)[0].summary["kinds"]

    def has_prompts(self, data_path: DataPath) -> bool:
        return self.kinds_in(data_path) != [TextKind.name]

    def answer_ends(self, data_path: DataPath) -> list[int]:
        """The tokens that this data teaches a model to stop with."""
        return [token for name in self.kinds_in(data_path) for token in self._kinds[name].end_ids()]

    def answers_in(self, data_path: DataPath) -> Iterator[Answer]:
        """Each completion or reply, as far as its row has it."""
        layout = self.layout(data_path)
        for row in map(layout.__getitem__, range(len(layout))):
            ids, is_target = split_marks(row.tokens)
            edges = np.flatnonzero(np.diff(is_target, prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2):
                first = 0 if row.positions is None else start - row.positions[start]
                yield Answer(ids[first:start].tolist(), ids[start:stop].tolist())

    @property
    def template_fields(self) -> tuple[str, ...]:
        return self._schema.template_fields

    def describe(self, data_path: DataPath) -> str:
        return summary.describe(*self._open(data_path), self.max_length)

    def _instance_at(self, layout: Layout, index: int, files: list[Path]) -> Instance:
        return self._instance(layout[index])

    def _instance(self, row: Row) -> Instance:
        padding = {"input_ids": self.tokenizer.pad_token_id or 0}
        named = row.sequences().items()
        return Instance({name: TensorField(values, padding.get(name, 0)) for name, values in named})

    def request_fields(self, request: JsonDict) -> JsonDict:
        """A predictor's input as a record, read as a line of the training data would be."""
        return {"tools": None, **self._schema.read_request(request)[1]}

    def kind_of(self, fields: JsonDict) -> RecordKind:
        return next(kind for kind in self._kinds.values() if kind.fields[0] in fields)

    def prompt_ids(self, fields: JsonDict) -> list[int]:
        return self.kind_of(fields).prompt_ids(fields)

    def end_ids(self, is_chat: bool) -> list[int]:
        """The tokens that training taught the model to end a completion or a reply with."""
        return self._kinds[ChatKind.name if is_chat else CompletionKind.name].end_ids()

    def instances_of(self, fields: JsonDict) -> list[Instance]:
        """The rows of one record, made as in training."""
        kind = self.kind_of(fields)
        if absent := [name for name in kind.fields if name not in fields]:
            raise RecordError(f"This record needs a '{absent[0]}' beside its '{kind.fields[0]}'.")
        parts = list(kind.encode([Record(0, kind.name, fields)], Notes()))
        starts = np.cumsum([0, *(len(part.tokens) for part in parts)])
        ends = [start + end for start, part in zip(starts, parts) for end in part.ends]
        documents = InMemory(np.concatenate([part.tokens for part in parts]), ends)
        layout = kind.layout(documents, self._rows)
        counts = layout.count()
        if counts.truncated_targets.count:
            raise RecordError(
                f"This completion has {counts.targets + counts.targets_cut_off} tokens, and "
                f"'max_target_length' is {self.max_target_length}."
            )
        if counts.truncated.count or counts.too_long.count:
            longest = np.diff([0, *ends]).max() - (counts.targets if self.max_target_length else 0)
            raise RecordError(
                f"This {'prompt' if self.max_target_length else 'record'} has {longest} tokens, "
                f"and 'max_length' is {self.max_length}."
            )
        return [self._instance(layout[index]) for index in range(len(layout))]

    def text_to_instance(self, text: Optional[str] = None, **fields: object) -> Instance:
        instances = self.instances_of(self.request_fields({"text": text, **fields}))
        if len(instances) != 1:
            raise ConfigurationError(
                f"This record makes {len(instances)} rows of up to {self.max_length} tokens, not "
                "one. Use `instances_of`, which returns them all."
            )
        return instances[0]
