"""Refuses validation data that is trained on, or that is put to the model in another way."""

from pathlib import Path
from typing import Optional

from allennlp.common.checks import ConfigurationError
from allennlp.data import DataLoader

from allennlp_finetune.data.errors import DataError, excerpt
from allennlp_finetune.data.files import find_files, identity
from allennlp_finetune.data.reader import TransformerLanguageModelReader
from allennlp_finetune.data.splitting import SplitReader, parse_split

_IF_MEANT = "If that is meant, set the reader's 'allow_overlap' to true."


def _files_and_side(loader: DataLoader) -> tuple[dict[object, Path], Optional[str]]:
    path, split = parse_split(loader.data_path, 0.5)
    try:
        files: dict[object, Path] = {identity(file): file for file in find_files(path)}
    except (DataError, OSError):  # the path means something else to its reader
        files = {str(path): Path(str(path))}
    return files, split.side if split else None


def _check_overlap(train: DataLoader, validation: DataLoader) -> None:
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
        if first[key] != second[key]:
            raise ConfigurationError(
                f"'{key}' is {first[key]!r} in 'dataset_reader' and {second[key]!r} in "
                "'validation_dataset_reader', so they split the file differently and training "
                "data would be validated on. Give both the same value."
            )


def _check_prompts(train: DataLoader, validation: DataLoader) -> None:
    first, second = train.reader.prompt_settings, validation.reader.prompt_settings
    for key in first:
        if first[key] != second[key] and validation.reader.has_prompts(validation.data_path):
            raise ConfigurationError(
                f"'{key}' is {excerpt(first[key])} for 'dataset_reader' and {excerpt(second[key])} "
                "for 'validation_dataset_reader', so the model would be validated on other prompts "
                "than it learns. Give both the same value."
            )


def check_validation_data(train: DataLoader, validation: Optional[DataLoader]) -> None:
    """Other readers are left alone: many old projects validate on their training file."""
    readers = [getattr(loader, "reader", None) for loader in (train, validation)]
    ours = [
        one for one in readers if isinstance(one, (TransformerLanguageModelReader, SplitReader))
    ]
    if not ours or not all(hasattr(loader, "data_path") for loader in (train, validation)):
        return
    if all(isinstance(reader, TransformerLanguageModelReader) for reader in readers):
        _check_prompts(train, validation)
    if not any(reader.allow_overlap for reader in ours):
        _check_overlap(train, validation)
