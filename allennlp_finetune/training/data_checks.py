"""Refuses validation data that is trained on, or that is put to the model in another way."""

from pathlib import Path
from typing import NamedTuple, Optional

from allennlp.common.checks import ConfigurationError
from allennlp.data import DataLoader, DatasetReader

from allennlp_finetune.data.cached_reader import CachedReader
from allennlp_finetune.data.errors import DataError, excerpt
from allennlp_finetune.data.files import DataPath, find_files, identity
from allennlp_finetune.data.reader import TransformerLanguageModelReader
from allennlp_finetune.data.splitting import SplitReader, parse_split
from allennlp_finetune.training.loaders import readers_in

_OURS = (CachedReader, SplitReader)
_IF_MEANT = "If that is meant, set the reader's 'allow_overlap' to true."


class _Source(NamedTuple):
    reader: DatasetReader
    data_path: DataPath


def _files_and_side(source: _Source) -> tuple[dict[object, Path], Optional[str]]:
    path, split = parse_split(source.data_path, 0.5)
    try:
        files: dict[object, Path] = {identity(file): file for file in find_files(path)}
    except (DataError, OSError):  # the path means something else to its reader
        files = {str(path): Path(str(path))}
    return files, split.side if split else None


def _check_overlap(train: _Source, validation: _Source) -> None:
    (trained, train_side), (validated, validation_side) = map(_files_and_side, (train, validation))
    shared = [file for key, file in validated.items() if key in trained]
    if not shared:
        return
    paths = (
        f"'train_data_path' is {train.data_path!r} and 'validation_data_path' is "
        f"{validation.data_path!r}"
    )
    if {train_side, validation_side} != {"train", "validation"}:
        raise ConfigurationError(
            f"{paths}, so both read the same documents of {shared[0]}, and training data would be "
            f"validated on. End the first in #train and the second in #validation, or name "
            f"separate files. {_IF_MEANT}"
        )
    splits_each_file = [not isinstance(one.reader, SplitReader) for one in (train, validation)]
    is_same_list = list(trained) == list(validated)
    if not all(splits_each_file) and (any(splits_each_file) or not is_same_list):
        raise ConfigurationError(
            f"{paths}. The reader 'split' counts instances over a whole path, so {shared[0]} would "
            "be split in two ways, and training data validated on. Give both the same path and "
            "reader."
        )
    first, second = train.reader.split_settings(), validation.reader.split_settings()
    for key in first:
        if first[key] != second.get(key):
            raise ConfigurationError(
                f"'{key}' is {first[key]!r} in 'dataset_reader' and {second.get(key)!r} in "
                "'validation_dataset_reader', so they split the file differently and training "
                "data would be validated on. Give both the same value."
            )


def _check_prompts(train: _Source, validation: _Source) -> None:
    first, second = train.reader.prompt_settings, validation.reader.prompt_settings
    for key in first:
        if first[key] != second[key] and validation.reader.has_prompts(validation.data_path):
            raise ConfigurationError(
                f"'{key}' is {excerpt(first[key])} for 'dataset_reader' and {excerpt(second[key])} "
                "for 'validation_dataset_reader', so the model would be validated on other prompts "
                "than it learns. Give both the same value."
            )


def _innermost(reader: DatasetReader) -> DatasetReader:
    """Ours, where one of AllenNLP's readers, such as `sharded`, wraps it."""
    return next((one for one in readers_in(reader) if isinstance(one, _OURS)), reader)


def check_validation_data(
    reader: DatasetReader,
    data_path: DataPath,
    validation_reader: DatasetReader,
    validation_path: Optional[DataPath],
) -> None:
    """Other readers are left alone: many old projects validate on their training file."""
    readers = _innermost(reader), _innermost(validation_reader)
    ours = [one for one in readers if isinstance(one, _OURS)]
    if not ours or validation_path is None:
        return
    sources = _Source(readers[0], data_path), _Source(readers[1], validation_path)
    if all(isinstance(one, TransformerLanguageModelReader) for one in (reader, validation_reader)):
        _check_prompts(*sources)
    if not any(one.allow_overlap for one in ours):
        _check_overlap(*sources)


def check_loaders(train: DataLoader, validation: Optional[DataLoader]) -> None:
    """For a trainer that a program builds, with no config."""
    if validation is not None and all(hasattr(one, "data_path") for one in (train, validation)):
        check_validation_data(
            train.reader, train.data_path, validation.reader, validation.data_path
        )
