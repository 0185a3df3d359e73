"""The `transformer_lm` dataset reader."""

import os
import random
from pathlib import Path
from typing import Any, Iterator, Optional

import numpy as np
from allennlp.common import file_utils
from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.data import DatasetReader, Instance
from allennlp.data.fields import TensorField

from allennlp_finetune.data import cache, summary
from allennlp_finetune.data.corpus import Corpus
from allennlp_finetune.data.errors import RecordError, data_error
from allennlp_finetune.data.files import DataPath, list_files
from allennlp_finetune.data.formats import FormatOptions
from allennlp_finetune.data.kinds import (
    ChatKind,
    CompletionKind,
    Framing,
    RecordKind,
    RowOptions,
    TextKind,
)
from allennlp_finetune.data.notes import Notes
from allennlp_finetune.data.packing import InMemory, Layout, Row
from allennlp_finetune.data.records import Record
from allennlp_finetune.data.schema import FieldNames, Schema
from allennlp_finetune.data.splitting import check_fraction, parse_split
from allennlp_finetune.data.tokenizing import TextEncoder
from allennlp_finetune.hub import HubOptions, find_origin
from allennlp_finetune.pretrained import (
    TokenizerSource,
    find_objective,
    load_config,
    position_limit,
)
from allennlp_finetune.registration import CheckedKeys, register, require
from allennlp_finetune.snapshot import Snapshot

LONGEST_DEFAULT_ROW = 1024


def _cache_folder(value: object) -> Optional[Path]:
    if value is None or value is True:
        return Path(file_utils.CACHE_DIRECTORY).with_name("token_cache")
    is_path = isinstance(value, (str, os.PathLike))
    require(is_path or value is False, "cache_directory", value, "a folder, or false")
    return Path(str(value)).expanduser() if is_path else None


def _row_options(
    framing: Framing,
    max_length: int,
    stride: Optional[int],
    packing: Optional[bool],
    bos_every_row: bool,
) -> RowOptions:
    is_framed = framing.objective.frames_rows
    shortest = len(framing.opening + framing.closing) + 1 if is_framed or bos_every_row else 2
    require(max_length >= shortest, "max_length", max_length, f"at least {shortest}")
    step = max_length if stride is None else stride
    require(1 <= step <= max_length, "stride", stride, f"from 1 to 'max_length' ({max_length})")
    expected = "false, since this tokenizer puts no token before a text"
    require(bool(framing.opening) or not bos_every_row, "bos_every_row", True, expected)
    return RowOptions(max_length, step, packing, bos_every_row)


@register(DatasetReader, "transformer_lm")
class TransformerLanguageModelReader(CheckedKeys, DatasetReader):
    """Reads text, prompts and chats into rows for the `transformer_lm` model."""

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
        validation_fraction: float = 0.1,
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
    ) -> None:
        super().__init__(max_instances, True, True, serialization_dir)
        self._options = FormatOptions(document, format, encoding, delimiter, quoting, header_line)
        self._cache_folder = _cache_folder(cache_directory)
        require(cache_limit_gb >= 0, "cache_limit_gb", cache_limit_gb, "a number from 0")
        self._cache_bytes = cache_limit_gb * 1e9
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        example = "an object, such as { enable_thinking: false }"
        require(isinstance(variables, dict), "chat_template_kwargs", variables, example)
        ignored = [] if ignore_fields is None else ignore_fields
        are_names = isinstance(ignored, (list, tuple)) and all(isinstance(n, str) for n in ignored)
        require(are_names, "ignore_fields", ignored, 'a list of names, such as ["label"]')
        self.allow_overlap = allow_overlap
        check_fraction(validation_fraction)
        self.validation_fraction = validation_fraction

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
        self._schema = Schema(names, prompt_template, ignored, bool(template))
        self._text = TextEncoder(self.tokenizer, parse_special_tokens)
        framing = Framing(self.tokenizer, self._text, self.objective)
        kinds: list[RecordKind] = [
            ChatKind(framing, self.tokenizer, variables),
            CompletionKind(framing),
            TextKind(framing, is_packed=packing is not False),
        ]
        self._kinds = {kind.name: kind for kind in kinds}

        default_length = min(limit or LONGEST_DEFAULT_ROW, LONGEST_DEFAULT_ROW)
        self.max_length = default_length if max_length is None else max_length
        self._rows = _row_options(framing, self.max_length, stride, packing, bos_every_row)
        #: Set for a lazy loader, which shuffles only the rows that it holds.
        self.shuffles_rows = False
        #: Set for a training run, which keeps to the data that it read first under each path.
        self.pins_data = False
        self._key_of_path: dict[str, str] = {}
        self._opened: dict[str, tuple[cache.TokenStore, Layout]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_opened": {}}  # a spawned worker maps the cache itself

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

    def _open(self, data_path: DataPath) -> tuple[cache.TokenStore, Layout]:
        pinned = self._key_of_path.get(repr(data_path)) if self.pins_data else None
        if pinned is not None and pinned not in self._opened:
            store = cache.load_cached(pinned, self._cache_folder)
            if store is not None:
                self._opened[pinned] = store, self._layout_of(data_path, store)
        if pinned in self._opened:
            return self._opened[pinned]

        path, split = parse_split(data_path, self.validation_fraction)
        listing = list_files(path)
        corpus = Corpus(listing.files, self._options, self._schema, self._kinds, split)
        settings = [corpus.describe(), self._text.fingerprint(), self.objective]
        key = cache.cache_key(listing.files, settings)
        if pinned not in (None, key):
            raise data_error(
                data_path,
                None,
                "this has changed since the run began, and the token cache has no copy of it. "
                "Put the old data back, and go on with --recover.",
            )
        if key not in self._opened:
            summary.report_files(data_path, listing)
            store = cache.load_or_build(corpus, key, self._cache_folder)
            layout = self._layout_of(data_path, store)
            summary.report(data_path, listing.files, store, layout, self.max_length)
            self._opened[key] = store, layout
            if self._cache_folder is not None:
                cache.trim(self._cache_folder, self._cache_bytes, keep=self._opened)
        self._key_of_path[repr(data_path)] = key
        return self._opened[key]

    def layout(self, data_path: DataPath) -> Layout:
        return self._open(data_path)[1]

    def fingerprint(self, data_path: DataPath) -> str:
        """Equal for two paths only if they give the same tokens, in as many rows."""
        store, layout = self._open(data_path)
        return f"{store.fingerprint}-{len(layout)}"

    def has_prompts(self, data_path: DataPath) -> bool:
        return self._open(data_path)[0].summary["kinds"] != [TextKind.name]

    def answer_ends(self, data_path: DataPath) -> list[int]:
        """The tokens that this data teaches a model to stop with."""
        kinds = self._open(data_path)[0].summary["kinds"]
        return [token for name in kinds for token in self._kinds[name].end_ids()]

    def describe(self, data_path: DataPath) -> str:
        return summary.describe(*self._open(data_path), self.max_length)

    def split_settings(self) -> dict[str, object]:
        """What decides the side that a document falls on."""
        fraction = {"validation_fraction": self.validation_fraction}
        return {**fraction, **vars(self._options), **self._schema.settings()}

    def _own_rows(self, row_count: int) -> range:
        rows = range(row_count)[: self.max_instances]
        if self._distributed_info is not None:
            rows = rows[self._distributed_info.global_rank :: self._distributed_info.world_size]
        return rows

    def count_instances(self, data_path: DataPath) -> int:
        """How many rows this process will read, known without reading them."""
        return len(self._own_rows(len(self.layout(data_path))))

    def _read(self, file_path: DataPath) -> Iterator[Instance]:
        layout = self.layout(file_path)
        rows: Any = self._own_rows(len(layout))
        if self._worker_info is not None:
            rows = rows[self._worker_info.id :: self._worker_info.num_workers]
        if self.shuffles_rows:
            order = np.arange(rows.start, rows.stop, rows.step)
            rows = np.random.default_rng(random.getrandbits(64)).permutation(order)
        for index in rows:
            yield self._instance(layout[int(index)])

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
        longest = np.diff([0, *ends]).max()
        if kind.stays_whole and longest > self.max_length:
            raise RecordError(
                f"This record has {longest} tokens, and 'max_length' is {self.max_length}."
            )
        documents = InMemory(np.concatenate([part.tokens for part in parts]), ends)
        layout = kind.layout(documents, self._rows)
        return [self._instance(layout[index]) for index in range(len(layout))]

    def text_to_instance(self, text: Optional[str] = None, **fields: object) -> Instance:
        instances = self.instances_of(self.request_fields({"text": text, **fields}))
        if len(instances) != 1:
            raise ConfigurationError(
                f"This record makes {len(instances)} rows of up to {self.max_length} tokens, not "
                "one. Use `instances_of`, which returns them all."
            )
        return instances[0]
