"""The `transformer_classifier` and `transformer_tagger` dataset readers."""

import copy
import logging
from pathlib import Path
from typing import Any, Collection, Iterator, Mapping, Optional

from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.data import DatasetReader, Instance

from allennlp_finetune.data.cache import TokenStore
from allennlp_finetune.data.cached_reader import CachedReader, checked_names
from allennlp_finetune.data.corpus import Corpus
from allennlp_finetune.data.errors import RecordError, data_error
from allennlp_finetune.data.files import DataPath, find_files
from allennlp_finetune.data.formats import FormatOptions, find_format, read_records
from allennlp_finetune.data.formats.options import UntaggedOptions, WordOptions
from allennlp_finetune.data.labelled import summary
from allennlp_finetune.data.labelled.encoding import (
    RowEncoder,
    TextRows,
    WordRows,
    spans_when_joined,
)
from allennlp_finetune.data.labelled.rows import LabelledRow, StoredRows
from allennlp_finetune.data.labelled.schemas import LabelledSchema, TextSchema, WordSchema
from allennlp_finetune.data.notes import Notes
from allennlp_finetune.data.splitting import Split, parse_split
from allennlp_finetune.data.tokenizing import Span
from allennlp_finetune.hub import HubOptions, find_origin
from allennlp_finetune.modeling.heads import CLASSIFIER, TAGGER
from allennlp_finetune.modeling.tasks.example import Example
from allennlp_finetune.pretrained import (
    TokenizerSource,
    load_config,
    position_limit,
    require_offsets,
)
from allennlp_finetune.registration import register, require
from allennlp_finetune.snapshot import Snapshot

logger = logging.getLogger(__name__)

LONGEST_DEFAULT_ROW = 512


def _example(row: LabelledRow, **place: Any) -> Example:
    labels = None if row.labels is None else tuple(row.labels)
    return Example(tuple(row.inputs), labels, window=row.window, windows=row.windows, **place)


class LabelledReader(CachedReader[StoredRows]):
    """The keys and the work that the two readers share."""

    objective: str
    _schema: LabelledSchema
    _encoder: RowEncoder

    def __init__(
        self,
        model_name: str,
        max_length: Optional[int] = None,
        format: Optional[str] = None,
        encoding: Optional[str] = None,
        delimiter: Optional[str] = None,
        quoting: bool = True,
        header_line: Optional[int] = None,
        ignore_fields: Any = None,
        cache_directory: Any = None,
        cache_limit_gb: float = 20.0,
        validation_fraction: float = 0.1,
        allow_overlap: bool = False,
        allow_unseen_labels: bool = False,
        tokenizer_name: Optional[str] = None,
        added_tokens: Any = None,
        revision: Optional[str] = None,
        trust_remote_code: bool = False,
        max_instances: Optional[int] = None,
        serialization_dir: Optional[str] = None,
    ) -> None:
        super().__init__(max_instances, True, True, serialization_dir)
        self._set_up(cache_directory, cache_limit_gb, validation_fraction, allow_overlap)
        require(format != "text", "format", format, "one with labels, which plain text lacks")
        self._storage = "line", format, encoding, delimiter, quoting, header_line
        self._ignored = checked_names("ignore_fields", ignore_fields)
        self.allow_unseen_labels = allow_unseen_labels
        hub = HubOptions(revision, trust_remote_code)
        source = TokenizerSource.from_keys(model_name, tokenizer_name, added_tokens, hub)
        snapshot = Snapshot.find(serialization_dir, source)
        if snapshot is not None:
            self.tokenizer, limit = snapshot.tokenizer(trust_remote_code), snapshot.position_limit
        else:
            origin = find_origin(model_name, hub)
            limit = position_limit(load_config(origin.name, None, origin.hub))
            self.tokenizer = source.load()
            require_offsets(self.tokenizer)
        default_length = min(limit or LONGEST_DEFAULT_ROW, LONGEST_DEFAULT_ROW)
        self.max_length = default_length if max_length is None else max_length
        self._warnings_given: set[str] = set()

    def _corpus(self, files: list[Path], split: Optional[Split]) -> Corpus:
        kinds = {self._encoder.name: self._encoder}
        return Corpus(files, self._options, self._schema, kinds, split, stores_rows=True)

    def _tokenizer_settings(self) -> list[object]:
        return []  # the encoder describes them

    def _layout_of(self, data_path: DataPath, store: TokenStore) -> StoredRows:
        return StoredRows(store)

    def _report(
        self, data_path: DataPath, files: list[Path], store: TokenStore, layout: StoredRows
    ) -> None:
        summary.report(data_path, files, store, self.max_length)

    def describe(self, data_path: DataPath) -> str:
        return summary.describe(self._open(data_path)[0], self.max_length)

    def _instance_at(self, layout: StoredRows, index: int, files: list[Path]) -> Instance:
        row, store = layout[index], layout.store
        example = _example(
            row,
            file=str(files[store.file_indices[index]]),
            line=int(store.lines[index]),
            record=index - row.window,
            may_have_unseen_labels=self.allow_unseen_labels,
        )
        return row.instance(example)

    def first_examples(self, data_path: DataPath) -> list[Example]:
        """A stand-in at each label's first place. A model that takes these takes all the rows."""
        store, files = self._open(data_path)[0], self._files_of_path[repr(data_path)]
        labels = summary.counts_of(store, "labels")
        found: dict[tuple[str, ...], summary.Seen] = {
            (label,): seen for label, seen in labels.items()
        }
        for count, seen in summary.counts_of(store, "labels_a_record").items():
            found.setdefault(tuple(labels)[: int(count)], seen)
        allows = self.allow_unseen_labels
        return [
            Example(
                (), names, str(files[seen.file_index]), seen.line, may_have_unseen_labels=allows
            )
            for names, seen in found.items()
        ]

    def for_prediction(self, labels: Collection[str] = ()) -> "LabelledReader":
        """A reader that needs no labels, and gives one instance for each record of a file."""
        reader = copy.copy(self)
        reader._schema = copy.copy(self._schema)
        reader._schema.needs_answer = False
        if isinstance(self._options, WordOptions):
            keys = {**vars(self._options), "tags": frozenset(labels)}
            reader._options = UntaggedOptions(**keys)
        return reader

    def _read(self, file_path: DataPath) -> Iterator[Instance]:
        if self._schema.needs_answer:
            yield from super()._read(file_path)
            return
        path, split = parse_split(file_path, self.validation_fraction)
        for file in find_files(path):
            file_format = find_format(file, self._options, self._schema)
            notes = Notes()
            records = read_records(file, file_format, self._options, self._schema, notes)
            if split is not None:  # the side that training had
                filled = (one for one in records if not self._encoder.is_empty(one.fields))
                records = split.select(filled)
            for line, kind, fields in records:
                try:
                    yield self._whole(
                        self._schema.read_request(fields) if kind == "text" else fields
                    )
                except RecordError as error:
                    raise data_error(file, line, str(error)) from None
            for _, remark in notes.as_json()["remarks"]:
                logger.info(f"{file}: {remark}")

    def _rows(self, fields: JsonDict) -> list[LabelledRow]:
        notes = Notes()
        rows = self._encoder.rows(fields, notes)
        for text in notes.as_json()["warnings"].keys() - self._warnings_given:
            self._warnings_given.add(text)
            logger.warning(text[0].upper() + text[1:])
        return rows

    def _whole(self, fields: JsonDict) -> Instance:
        (row,) = self._rows(fields)
        return row.instance(_example(row))


@register(DatasetReader, "transformer_classifier")
class TransformerClassifierReader(LabelledReader):
    """Reads a text or a pair, with one label, several or a number."""

    objective = CLASSIFIER.name

    def __init__(
        self,
        model_name: str,
        text_key: str = "text",
        text_pair_key: Optional[str] = None,
        label_key: str = "label",
        label_delimiter: Optional[str] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_name, **kwargs)
        require(label_delimiter != "", "label_delimiter", "", 'a separator, such as "|"')
        pair = {} if text_pair_key is None else {"text_pair": text_pair_key}
        names = {"text": text_key, **pair, "label": label_key}
        self._options = FormatOptions(*self._storage)
        self._schema = TextSchema(names, self._ignored, label_delimiter)
        self._encoder = TextRows(self.tokenizer, self.max_length, 1 + len(pair))

    def instance_for(self, request: Mapping[str, object]) -> Instance:
        """A predictor's input, read as a record of the training data would be."""
        return self._whole(self._schema.read_request(request))

    def text_to_instance(
        self, text: str, text_pair: Optional[str] = None, label: object = None
    ) -> Instance:
        if label is None:
            return self.instance_for({"text": text, "text_pair": text_pair})
        values = {"text": text, "text_pair": text_pair, "label": label}
        return self._whole(self._schema.fields_of(values))


@register(DatasetReader, "transformer_tagger")
class TransformerTaggerReader(LabelledReader):
    """Reads sentences whose words each have a tag."""

    objective = TAGGER.name
    _encoder: WordRows

    def __init__(
        self,
        model_name: str,
        tokens_key: str = "tokens",
        tags_key: str = "tags",
        tag_column: Any = None,
        word_column: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_name, **kwargs)
        self._options = WordOptions(*self._storage, word_column, tag_column)
        self._schema = WordSchema({"tokens": tokens_key, "tags": tags_key}, self._ignored)
        self._encoder = WordRows(self.tokenizer, self.max_length)

    def _whole(self, fields: JsonDict) -> Instance:
        """It stands for all of the sentence. The predictor makes the windows from its words."""
        words = fields["tokens"] if "tokens" in fields else fields["text"].split()
        row = next(
            iter(self._rows({"tokens": words, "tags": None})), LabelledRow([], None, [], None)
        )
        return row.instance(Example(tuple(words), text=fields.get("text")))

    def instances_for(
        self, request: Mapping[str, object]
    ) -> tuple[list[Instance], str, list[Span]]:
        """The rows of a predictor's input, its text, and where each word lies in that."""
        fields = self._schema.read_request(request)
        if "text" in fields:
            text, (rows, spans) = fields["text"], self._encoder.rows_of_text(fields["text"])
        else:
            text, spans = " ".join(fields["tokens"]), spans_when_joined(fields["tokens"])
            rows = self._rows(fields)
        return [row.instance(_example(row)) for row in rows], text, spans

    def text_to_instance(self, tokens: list[str], tags: Optional[list[str]] = None) -> Instance:
        values = {"tokens": tokens} if tags is None else {"tokens": tokens, "tags": tags}
        rows = self._rows(self._schema.fields_of(values))
        if len(rows) != 1:
            raise ConfigurationError(
                f"This sentence makes {len(rows)} rows of up to {self.max_length} tokens, not one. "
                "Use the predictor, which joins them."
            )
        return rows[0].instance(_example(rows[0]))
