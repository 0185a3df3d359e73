"""The `transformer_lm` dataset reader."""

import codecs
import dataclasses
import os
import random
from pathlib import Path
from typing import Any, Iterator, Optional, Union

import numpy as np
import torch
from allennlp.common import file_utils
from allennlp.common.checks import ConfigurationError
from allennlp.data import DatasetReader, Instance
from allennlp.data.fields import TensorField

from allennlp_finetune.data import summary
from allennlp_finetune.data.cache import TokenStore, cache_key, load_cached, load_or_build
from allennlp_finetune.data.corpus import Corpus
from allennlp_finetune.data.documents import DocumentEncoder, split_marks
from allennlp_finetune.data.errors import data_error
from allennlp_finetune.data.files import find_files
from allennlp_finetune.data.packing import Documents, Frame, InMemory, Records, Row, Windows
from allennlp_finetune.data.records import (
    FieldNames,
    Record,
    RecordError,
    checked_messages,
    checked_text,
)
from allennlp_finetune.data.sources import DOCUMENTS, FORMATS, SourceOptions, find_format
from allennlp_finetune.data.splitting import check_fraction, parse_split
from allennlp_finetune.pretrained import (
    TokenizerSource,
    find_objective,
    load_config,
    position_limit,
)
from allennlp_finetune.registration import CheckedKeys, register, require, require_choice
from allennlp_finetune.snapshot import Snapshot

LONGEST_DEFAULT_ROW = 1024

Layout = Union[Windows, Records]


def _source_options(options: SourceOptions) -> SourceOptions:
    require_choice("document", options.document, DOCUMENTS)
    if options.format is not None:
        require_choice("format", options.format, FORMATS)
    delimiter = options.delimiter
    require(delimiter is None or len(delimiter) == 1, "delimiter", delimiter, "one character")
    try:
        codecs.lookup(options.encoding or "utf-8")
    except LookupError:
        require(False, "encoding", options.encoding, 'a Python codec, such as "cp1252"')
    return options


def _cache_folder(value: Any) -> Optional[Path]:
    if value is None or value is True:
        return Path(file_utils.CACHE_DIRECTORY).with_name("token_cache")
    is_valid = value is False or isinstance(value, (str, os.PathLike))
    require(is_valid, "cache_directory", value, "a folder, or false")
    return None if value is False else Path(value).expanduser()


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
    ) -> None:
        super().__init__(max_instances, True, True, serialization_dir)
        fields = FieldNames(text_key, prompt_key, completion_key, messages_key)
        self._options = _source_options(
            SourceOptions(fields, document, format, encoding, delimiter, quoting)
        )
        self._cache_folder = _cache_folder(cache_directory)
        check_fraction(validation_fraction)
        self.validation_fraction = validation_fraction

        source = TokenizerSource.from_keys(model_name, tokenizer_name, added_tokens)
        snapshot = Snapshot.find(serialization_dir, source)
        if snapshot is not None and objective in (None, snapshot.objective):
            self.tokenizer, self.objective = snapshot.tokenizer(), snapshot.objective
            limit = snapshot.position_limit
        else:
            config = load_config(model_name)
            self.tokenizer, self.objective = source.load(), find_objective(config, objective)
            limit = position_limit(config)
        self.chat_template = chat_template
        if chat_template is not None:
            require("{" in chat_template, "chat_template", chat_template, "a Jinja template's text")
            self.tokenizer.chat_template = chat_template
        self._packing = packing
        self._encoder = DocumentEncoder(
            self.tokenizer, self.objective, parse_special_tokens, packs_text=packing is not False
        )
        is_framed = self._encoder.objective.frames_rows
        self._frame = Frame(self._encoder.opening, self._encoder.closing) if is_framed else None

        default_length = min(limit or LONGEST_DEFAULT_ROW, LONGEST_DEFAULT_ROW)
        self.max_length = default_length if max_length is None else max_length
        shortest = len(self._encoder.opening + self._encoder.closing) + 1 if is_framed else 2
        require(self.max_length >= shortest, "max_length", max_length, f"at least {shortest}")
        self._stride = self.max_length if stride is None else stride
        require(
            1 <= self._stride <= self.max_length,
            "stride",
            stride,
            f"from 1 to 'max_length' ({self.max_length})",
        )
        #: Set for a lazy loader, which shuffles only the rows that it holds.
        self.shuffles_rows = False
        #: Set for a training run, which keeps to the data that it read first under each path.
        self.pins_data = False
        self._key_of_path: dict[str, str] = {}
        self._opened: dict[str, tuple[TokenStore, Layout]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}}  # a spawned worker maps the cache itself

    def _layout_of(self, documents: Documents, kind: str) -> Layout:
        if kind == "text":
            packing = self._packing is not False
            return Windows(documents, self.max_length, self._stride, packing, self._frame)
        return Records(documents, self.max_length, bool(self._packing))

    def _open(self, data_path: Any) -> tuple[TokenStore, Layout]:
        pinned = self._key_of_path.get(repr(data_path)) if self.pins_data else None
        if pinned is not None and pinned not in self._opened:
            store = load_cached(pinned, self._cache_folder)
            if store is not None:
                self._opened[pinned] = store, self._layout_of(store, store.summary["kind"])
        if pinned in self._opened:
            return self._opened[pinned]

        path, split = parse_split(data_path, self.validation_fraction)
        files = find_files(path)
        formats = [find_format(file, self._options) for file in files]
        settings = [dataclasses.asdict(self._options), formats, split and dataclasses.asdict(split)]
        key = cache_key(files, [settings, self._encoder.describe()])
        if pinned not in (None, key):
            raise data_error(
                data_path,
                None,
                "this has changed since the run began, and the token cache has no copy of it. "
                "Put the old data back, and go on with --recover.",
            )
        if key not in self._opened:
            corpus = Corpus(files, formats, self._options, self._encoder, split)
            store = load_or_build(corpus, key, self._cache_folder)
            kind = store.summary["kind"]
            if kind != "text" and self._stride < self.max_length:
                raise data_error(
                    data_path,
                    None,
                    f"'stride' is {self._stride}, but it slides over plain text only, and these "
                    f"are {kind} records. Remove the key.",
                )
            layout = self._layout_of(store, kind)
            summary.report(data_path, files, store, layout.count(), len(layout), self.max_length)
            self._opened[key] = store, layout
        self._key_of_path[repr(data_path)] = key
        return self._opened[key]

    def layout(self, data_path: Any) -> Layout:
        return self._open(data_path)[1]

    def fingerprint(self, data_path: Any) -> str:
        """Equal for two paths only if they give the same tokens, in as many rows."""
        store, layout = self._open(data_path)
        return f"{store.fingerprint}-{len(layout)}"

    def split_settings(self) -> dict[str, Any]:
        """What decides the side that a document falls on."""
        return {"validation_fraction": self.validation_fraction, **vars(self._options)}

    def _own_rows(self, row_count: int) -> range:
        rows = range(row_count)[: self.max_instances]
        if self._distributed_info is not None:
            rows = rows[self._distributed_info.global_rank :: self._distributed_info.world_size]
        return rows

    def count_instances(self, data_path: Any) -> int:
        """How many rows this process will read, known without reading them."""
        return len(self._own_rows(len(self.layout(data_path))))

    def _read(self, file_path: Any) -> Iterator[Instance]:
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
        ids, is_target = split_marks(row.tokens)
        fields = {
            "input_ids": TensorField(ids.astype(np.int64), self.tokenizer.pad_token_id or 0),
            "attention_mask": TensorField(torch.ones(len(ids), dtype=torch.bool), False),
            "target_mask": TensorField(is_target, False),
        }
        if row.positions is not None:
            fields["position_ids"] = TensorField(row.positions.astype(np.int64), 0)
        return Instance(fields)

    def request_fields(self, request: dict[str, Any]) -> dict[str, Any]:
        """What a predictor's input holds, under the usual names or this reader's own."""
        found = {}
        for field in dataclasses.fields(FieldNames):
            name = self._options.fields.locate(field.name, request) or field.name
            if request.get(name) is not None:
                check = checked_messages if field.name == "messages" else checked_text
                found[field.name] = check(request[name], name)
        for wanted in (("messages",), ("prompt", "completion"), ("prompt",), ("text",)):
            if all(name in found for name in wanted):
                return {"tools": request.get("tools"), **{name: found[name] for name in wanted}}
        raise RecordError(
            f"An input needs 'text', 'prompt' or 'messages', but this one has {list(request)}."
        )

    def prompt_ids(self, fields: dict[str, Any]) -> list[int]:
        if "messages" in fields:
            return self._encoder.chat.prompt_ids(fields["messages"], fields.get("tools"))
        return self._encoder.prompt_ids(fields["prompt"])

    def end_ids(self, is_chat: bool) -> list[int]:
        """The tokens that training taught the model to end a completion or a reply with."""
        return self._encoder.closing + (self._encoder.chat.end_of_turn_ids() if is_chat else [])

    def instances_of(self, fields: dict[str, Any]) -> list[Instance]:
        """The rows of one record, made as in training."""
        if "text" in fields:
            record = Record(0, "text", fields["text"])
            tokens = np.concatenate([part.tokens for part in self._encoder.encode_texts([record])])
        elif "messages" in fields:
            record = Record(0, "chat", fields["messages"], fields.get("tools"))
            tokens = self._encoder.encode_chat(record)
        else:
            record = Record(0, "prompt", (fields["prompt"], fields["completion"]))
            (tokens,) = self._encoder.encode_prompts([record])
        self._encoder.check_kind(record)
        if record.kind != "text" and len(tokens) > self.max_length:
            raise RecordError(
                f"This record has {len(tokens)} tokens, and 'max_length' is {self.max_length}."
            )
        layout = self._layout_of(InMemory(tokens), record.kind)
        return [self._instance(layout[index]) for index in range(len(layout))]

    def text_to_instance(self, text: Optional[str] = None, **fields: Any) -> Instance:
        instances = self.instances_of(self.request_fields({"text": text, **fields}))
        if len(instances) != 1:
            raise ConfigurationError(
                f"This record makes {len(instances)} rows of up to {self.max_length} tokens, not "
                "one. Use `instances_of`, which returns them all."
            )
        return instances[0]
