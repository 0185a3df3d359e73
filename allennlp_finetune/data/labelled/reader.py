"""The `transformer_classifier` and `transformer_tagger` dataset readers."""

import copy
import logging
import math
from pathlib import Path
from typing import Any, Collection, Iterator, Mapping, Optional

from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.data import DatasetReader, Instance

from allennlp_finetune.data.cache import TokenStore
from allennlp_finetune.data.cached_reader import CachedReader, checked_names
from allennlp_finetune.data.corpus import Corpus, Selection
from allennlp_finetune.data.errors import RecordError, data_error
from allennlp_finetune.data.files import DataPath, find_files
from allennlp_finetune.data.formats import FormatOptions, find_format, read_records
from allennlp_finetune.data.formats.options import UntaggedOptions, WordOptions
from allennlp_finetune.data.labelled import summary
from allennlp_finetune.data.labelled.encoding import RowEncoder, TextRows
from allennlp_finetune.data.labelled.rows import LabelledRow, StoredRows
from allennlp_finetune.data.labelled.schemas import LabelledSchema, TextSchema, WordSchema
from allennlp_finetune.data.labelled.word_rows import LENGTH_STEP, Tagged, WordRows
from allennlp_finetune.data.notes import Count, Notes
from allennlp_finetune.data.records import Record
from allennlp_finetune.data.splitting import Side
from allennlp_finetune.hub import HubOptions, find_origin
from allennlp_finetune.modeling.heads import CLASSIFIER, TAGGER
from allennlp_finetune.modeling.tasks.example import Example, TaggedText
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
# One long row among sentences does not make a model that can read documents.
_MOST_USUAL_LENGTHS = 4


def _example(row: LabelledRow, **place: Any) -> Example:
    labels = None if row.labels is None else tuple(row.labels)
    place.update(window=row.window, windows=row.windows, pieces=row.pieces and tuple(row.pieces))
    return Example(tuple(row.inputs), labels, **place)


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
        validation_fraction: Optional[float] = None,
        allow_overlap: bool = False,
        allow_unseen_labels: bool = False,
        tokenizer_name: Optional[str] = None,
        added_tokens: Any = None,
        revision: Optional[str] = None,
        trust_remote_code: bool = False,
        max_instances: Optional[int] = None,
        serialization_dir: Optional[str] = None,
        exact_labels: bool = False,
        parse_special_tokens: bool = False,
    ) -> None:
        super().__init__(max_instances, True, True, serialization_dir)
        self._set_up(cache_directory, cache_limit_gb, validation_fraction, allow_overlap)
        require(format != "text", "format", format, "one with labels, which plain text lacks")
        self._storage = "line", format, encoding, delimiter, quoting, header_line
        self._ignored = checked_names("ignore_fields", ignore_fields)
        self.allow_unseen_labels = allow_unseen_labels
        self.exact_labels = exact_labels or not self.defaults.merges_labels
        self.parses_special_tokens = (
            parse_special_tokens or not self.defaults.escapes_special_tokens
        )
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

    def _encoder_for(self, selection: Selection) -> RowEncoder:
        return self._encoder

    def _corpus(self, selection: Selection) -> Corpus:
        encoder = self._encoder_for(selection)
        keys = self._options, self._schema, {encoder.name: encoder}
        return Corpus(selection, *keys, survey=encoder.survey, stores_rows=True)

    def _tokenizer_settings(self) -> list[object]:
        return []  # the encoder describes them

    def _layout_of(self, data_path: DataPath, store: TokenStore) -> StoredRows:
        return StoredRows(store)

    def _refuse_misreadings(
        self, data_path: DataPath, files: list[Path], store: TokenStore
    ) -> None:
        if not self.exact_labels:
            for error in summary.misread_labels(files, store, self.objective == TAGGER.name):
                raise error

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
            **self._label_flags,
        )
        return row.instance(example)

    @property
    def _label_flags(self) -> dict[str, bool]:
        return {
            "may_have_unseen_labels": self.allow_unseen_labels,
            "has_exact_labels": self.exact_labels,
        }

    def counts_of(self, data_path: DataPath, group: str) -> dict[str, Count]:
        """Of the "labels", or of the "labels_a_record"."""
        return summary.counts_of(self._open(data_path)[0], group)

    def stand_in(self, data_path: DataPath, count: Count, labels: tuple[str, ...]) -> Example:
        """A row with these labels, at the first place of what was counted."""
        (index, line), files = count.places[0], self._files_of_path[repr(data_path)]
        return Example((), labels, str(files[index]), line, **self._label_flags)  # type: ignore[arg-type]

    def first_examples(self, data_path: DataPath) -> list[Example]:
        """A stand-in at each label's first place. A model that takes these takes all the rows."""
        labels = self.counts_of(data_path, "labels")
        found: dict[tuple[str, ...], Count] = {(label,): count for label, count in labels.items()}
        for size, count in self.counts_of(data_path, "labels_a_record").items():
            found.setdefault(tuple(labels)[: int(size)], count)
        return [self.stand_in(data_path, count, names) for names, count in found.items()]

    def instances_of(self, fields: JsonDict, number: int) -> list[Instance]:
        """The rows that validation makes of a record. Each record needs a `number` of its own."""
        rows = self._encoder.rows(fields, Notes())
        return [row.instance(_example(row, record=number, **self._label_flags)) for row in rows]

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
        path, split = self._parse_split(file_path)
        files = find_files(path)

        def records_in(file: Path, notes: Notes) -> Iterator[Record]:
            file_format = find_format(file, self._options, self._schema)
            records = read_records(file, file_format, self._options, self._schema, notes)
            return (one for one in records if not (split and self._encoder.is_empty(one.fields)))

        first_reading = (records_in(file, Notes()) for file in files)
        inputs = self._encoder.inputs
        side = Side(split, first_reading, lambda one: inputs(one.fields)) if split else None
        for file in files:
            records = records_in(file, notes := Notes())
            for line, kind, fields in records if side is None else side.select(records):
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
        return row.instance(_example(row, **self._label_flags))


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
        self._schema = TextSchema(names, self._ignored, label_delimiter, self.defaults.is_strict)
        self.takes_pairs, parses = bool(pair), self.parses_special_tokens
        self._encoder = TextRows(self.tokenizer, self.max_length, 1 + len(pair), parses)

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
        is_typed = self.defaults.tags_raw_text
        self._options = WordOptions(
            *self._storage,
            word_column,
            tag_column,
            tokens_key=None if tokens_key == "tokens" else tokens_key,
            tags_key=None if tags_key == "tags" else tags_key,
            heeds_names=is_typed,
        )
        self._schema = WordSchema({"tokens": tokens_key, "tags": tags_key}, self._ignored)
        keys = self.max_length, self.parses_special_tokens, is_typed
        self._encoder = WordRows(self.tokenizer, *keys)

    def _encoder_for(self, selection: Selection) -> RowEncoder:
        encoder = copy.copy(self._encoder)
        encoder.varies_spacing = selection.scored is not None
        return encoder

    def tagged_text(self, *data_paths: DataPath) -> TaggedText:
        lengths = [
            (int(steps) * LENGTH_STEP, count.times)
            for path in data_paths
            for steps, count in self.counts_of(path, "lengths").items()
        ]
        sentences = sum(times for _, times in lengths)
        usual = math.ceil(sum(length * times for length, times in lengths) / sentences)
        by_token = sum(self.counts_of(p, "sizes")["sentences_by_token"].times for p in data_paths)
        strategy = "simple" if by_token > sentences / 10 else "first"
        return TaggedText(strategy, usual, min(max(lengths)[0], _MOST_USUAL_LENGTHS * usual))

    def _whole(self, fields: JsonDict) -> Instance:
        """It stands for all of the sentence. The predictor makes the windows from its words."""
        words = fields["tokens"] if "tokens" in fields else fields["text"].split()
        row = next(
            iter(self._rows({"tokens": words, "tags": None})), LabelledRow([], None, [], None)
        )
        return row.instance(Example(tuple(words), text=fields.get("text")))

    def sentences_for(
        self, request: Mapping[str, object], learned: Optional[TaggedText]
    ) -> tuple[str, list[tuple[Tagged, list[Instance]]]]:
        """The text of a predictor's input, and each of its sentences with its rows."""
        fields = self._schema.read_request(request)
        if "text" in fields:
            text, sentences = fields["text"], self._encoder.of_text(fields["text"], learned)
        else:
            text, sentences = " ".join(fields["tokens"]), [self._encoder.of_words(fields, Notes())]
        return text, [(one, [r.instance(_example(r)) for r in one.rows]) for one in sentences]

    def text_to_instance(self, tokens: list[str], tags: Optional[list[str]] = None) -> Instance:
        values = {"tokens": tokens} if tags is None else {"tokens": tokens, "tags": tags}
        rows = self._rows(self._schema.fields_of(values))
        if len(rows) != 1:
            raise ConfigurationError(
                f"This sentence makes {len(rows)} rows of up to {self.max_length} tokens, not one. "
                "Use the predictor, which joins them."
            )
        return rows[0].instance(_example(rows[0], **self._label_flags))
