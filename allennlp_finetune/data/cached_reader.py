"""What the readers share: from a data path, through the token cache, to each worker's rows."""

import dataclasses
import itertools
import os
import random
from pathlib import Path
from typing import Generic, Iterable, Iterator, Optional, Sequence, Sized, TypeVar

import numpy as np
from allennlp.common import file_utils
from allennlp.data import DatasetReader, Instance

from allennlp_finetune.data import cache, summary
from allennlp_finetune.data.corpus import Corpus, Selection
from allennlp_finetune.data.errors import data_error
from allennlp_finetune.data.files import DataPath, list_files, path_key
from allennlp_finetune.data.formats import FormatOptions
from allennlp_finetune.data.formats.fields import FieldReader
from allennlp_finetune.data.records import Record
from allennlp_finetune.data.repeats import Scored, Seen, refuse_copies
from allennlp_finetune.data.splitting import Split, checked_fraction, parse_split
from allennlp_finetune.defaults import Defaults
from allennlp_finetune.registration import CheckedKeys, require

_Layout = TypeVar("_Layout", bound=Sized)


def _cache_folder(value: object) -> Optional[Path]:
    if value is None or value is True:
        return Path(file_utils.CACHE_DIRECTORY).with_name("token_cache")
    is_path = isinstance(value, (str, os.PathLike))
    require(is_path or value is False, "cache_directory", value, "a folder, or false")
    return Path(str(value)).expanduser() if is_path else None


def checked_names(key: str, value: object) -> list[str]:
    names = [] if value is None else value
    are_names = isinstance(names, (list, tuple)) and all(isinstance(n, str) for n in names)
    require(are_names, key, names, 'a list of names, such as ["label"]')
    return list(names)  # type: ignore[call-overload]


class CachedReader(CheckedKeys, DatasetReader, Generic[_Layout]):
    """It has no constructor of its own, since AllenNLP would take its arguments for keys."""

    _options: FormatOptions
    _schema: FieldReader

    def _set_up(
        self,
        cache_directory: object,
        cache_limit_gb: float,
        validation_fraction: Optional[float],
        allow_overlap: bool,
    ) -> None:
        self._cache_folder = _cache_folder(cache_directory)
        require(cache_limit_gb >= 0, "cache_limit_gb", cache_limit_gb, "a number from 0")
        self._cache_bytes = cache_limit_gb * 1e9
        self.defaults, self.allow_overlap = Defaults.of(self.serialization_dir), allow_overlap
        self.validation_fraction = checked_fraction(validation_fraction)
        self.has_own_fraction = validation_fraction is not None
        #: For each path that is trained on, the data whose inputs it leaves out.
        self._scored_beside: dict[str, Sequence[Scored]] = {}
        #: Set for a lazy loader, which shuffles only the rows that it holds.
        self.shuffles_rows = False
        #: Set for a training run, which keeps to the data that it read first under each path.
        self.pins_data = False
        self._key_of_path: dict[str, str] = {}
        self._files_of_path: dict[str, list[Path]] = {}
        self._opened: dict[str, tuple[cache.TokenStore, _Layout]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_opened": {}}  # a spawned worker maps the cache itself

    def _corpus(self, selection: Selection) -> Corpus:
        raise NotImplementedError

    def _tokenizer_settings(self) -> list[object]:
        """All that the tokens depend on, beside what the corpus describes."""
        raise NotImplementedError

    def _layout_of(self, data_path: DataPath, store: cache.TokenStore) -> _Layout:
        raise NotImplementedError

    def _refuse_misreadings(
        self, data_path: DataPath, files: list[Path], store: cache.TokenStore
    ) -> None:
        """For faults of the files as a whole, which may be why a side of them is empty."""

    def _report(
        self, data_path: DataPath, files: list[Path], store: cache.TokenStore, layout: _Layout
    ) -> None:
        """Tell the log what the data holds, and refuse it if nothing can be learned from it."""
        raise NotImplementedError

    def _instance_at(self, layout: _Layout, index: int, files: list[Path]) -> Instance:
        raise NotImplementedError

    def describe(self, data_path: DataPath) -> str:
        """The data in a line, for a model card."""
        raise NotImplementedError

    def _parse_split(self, data_path: DataPath) -> tuple[DataPath, Optional[Split]]:
        path, split = parse_split(data_path, self.validation_fraction)
        joins = self.defaults.separates_repeats and not self.allow_overlap
        by_file = self.defaults.splits_each_file
        return path, split and dataclasses.replace(split, joins_repeats=joins, by_file=by_file)

    def _unopened(self, data_path: DataPath) -> Corpus:
        path, split = self._parse_split(data_path)
        return self._corpus(Selection(list_files(path).files, split))

    def records(self, data_path: DataPath) -> Iterator[Record]:
        """Those of the validation or the test data, as they were before they became tokens."""
        return itertools.islice(self._unopened(data_path).records(), self.max_instances)

    def inputs_in(self, data_path: DataPath) -> Seen:
        corpus = self._unopened(data_path)
        return Seen(map(corpus.inputs_of, itertools.islice(corpus.records(), self.max_instances)))

    @property
    def has_training_data(self) -> bool:
        return bool(self._scored_beside)

    def train_on(self, data_path: DataPath, scored: Sequence[Scored]) -> None:
        """Read this path as training data from now on, which leaves the scored inputs out."""
        self._scored_beside[path_key(data_path)] = scored
        self._key_of_path.pop(repr(data_path), None)
        store, files = self._open(data_path)[0], self._files_of_path[repr(data_path)]
        for error in summary.obstacles_to_training(files, store):
            self.defaults.refuse(error)

    def _open(self, data_path: DataPath) -> tuple[cache.TokenStore, _Layout]:
        pinned = self._key_of_path.get(repr(data_path)) if self.pins_data else None
        if pinned is not None and pinned not in self._opened:
            store = cache.load_cached(pinned, self._cache_folder)
            if store is not None:
                self._opened[pinned] = store, self._layout_of(data_path, store)
        if pinned in self._opened:
            return self._opened[pinned]

        path, split = self._parse_split(data_path)
        listing, scored = list_files(path), self._scored_beside.get(path_key(data_path))
        corpus = self._corpus(Selection(listing.files, split, scored))
        key = cache.cache_key(listing.files, [corpus.describe(), *self._tokenizer_settings()])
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
            self._refuse_misreadings(data_path, listing.files, store)
            refuse_copies(data_path, scored or (), store.summary["shares_of_scored"])
            layout = self._layout_of(data_path, store)
            self._report(data_path, listing.files, store, layout)
            self._opened[key] = store, layout
            if self._cache_folder is not None:
                cache.trim(self._cache_folder, self._cache_bytes, keep=self._opened)
        self._key_of_path[repr(data_path)] = key
        self._files_of_path[repr(data_path)] = listing.files
        return self._opened[key]

    def layout(self, data_path: DataPath) -> _Layout:
        return self._open(data_path)[1]

    def fingerprint(self, data_path: DataPath) -> str:
        """Equal for two paths only if they give the same tokens, in as many rows."""
        store, layout = self._open(data_path)
        return f"{store.fingerprint}-{len(layout)}"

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
        rows, files = self._own_rows(len(layout)), self._files_of_path[repr(file_path)]
        if self._worker_info is not None:
            rows = rows[self._worker_info.id :: self._worker_info.num_workers]
        order: Iterable[int] = rows
        if self.shuffles_rows:
            numbers = np.arange(rows.start, rows.stop, rows.step)
            order = np.random.default_rng(random.getrandbits(64)).permutation(numbers)
        for index in order:
            yield self._instance_at(layout, int(index), files)
