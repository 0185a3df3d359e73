"""Tells the log which labels the data has, and refuses data that cannot have been read rightly."""

import logging
from pathlib import Path
from typing import Iterator

from allennlp_finetune.console import LOG_ONLY
from allennlp_finetune.data import summary
from allennlp_finetune.data.cache import TokenStore
from allennlp_finetune.data.errors import DataError, data_error, excerpt
from allennlp_finetune.data.files import DataPath
from allennlp_finetune.data.labelled import misreadings
from allennlp_finetune.data.notes import Count, counts_in
from allennlp_finetune.modeling.tasks.example import are_measurements, as_number
from allennlp_finetune.modeling.tasks.spelling import spelling_key

logger = logging.getLogger(__name__)

_LABELS_SHOWN = 20
_FEW_RECORDS = 3


def counts_of(store: TokenStore, group: str) -> dict[str, Count]:
    return counts_in(store.summary, group)


def _is_tagged(store: TokenStore) -> bool:
    return store.summary["kinds"] == ["tagged"]


def _label_counts(labels: dict[str, Count], most: int) -> str:
    if are_measurements(labels):
        ordered = sorted(labels, key=float)
        return f"{len(labels):,} different numbers from {ordered[0]} to {ordered[-1]}"
    ordered = sorted(labels, key=lambda label: -labels[label].times)
    shown = [f"{excerpt(label)} {labels[label].times:,}" for label in ordered[:most]]
    if len(ordered) > most:
        shown.append(f"and {len(ordered) - most:,} more, down to {labels[ordered[-1]].times:,}")
    return f"{len(labels):,} label{'s' * (len(labels) != 1)}: {', '.join(shown)}"


def _sizes(store: TokenStore, max_length: int) -> str:
    records, rows = store.summary["kept"], len(store.ends)
    tokens = counts_of(store, "sizes")["tokens"].times
    if not _is_tagged(store):
        return f"{records:,} records, {tokens:,} tokens"
    words = counts_of(store, "sizes")["words"].times
    windows = f", in {rows:,} rows of up to {max_length}" if rows > records else ""
    return f"{records:,} sentences, {words:,} words, {tokens:,} tokens{windows}"


def describe(store: TokenStore, max_length: int) -> str:
    labels = counts_of(store, "labels")
    return f"{_sizes(store, max_length)}; {_label_counts(labels, _LABELS_SHOWN)}"


def _refuse_wrong_layout(data_path: DataPath, store: TokenStore) -> None:
    records, labels = store.summary["kept"], counts_of(store, "labels")
    if records <= _FEW_RECORDS:
        return
    if _is_tagged(store) and counts_of(store, "sizes")["words"].times == records:
        raise data_error(
            data_path,
            None,
            f"each of its {records:,} sentences has one word. In columns, put a blank line "
            "between sentences only, and set the reader's 'format' to \"conll\".",
        )
    is_flags = set(map(as_number, labels)) == {0, 1} and not _is_tagged(store)
    if is_flags and all(seen.times == records for seen in labels.values()):
        problem = "its labels are a flag for each class. List the labels that apply in their place."
        raise data_error(data_path, None, problem)


def misread_labels(files: list[Path], store: TokenStore, is_tagged: bool) -> Iterator[DataError]:
    labels = misreadings.Labels(files, counts_of(store, "all_labels"), store.summary["records"])
    if is_tagged:
        return misreadings.of_tags(labels)
    return misreadings.of_texts(labels, counts_of(store, "totals"), len(counts_of(store, "texts")))


def _warn_of_equal_numbers(files: list[Path], labels: dict[str, Count]) -> None:
    """007 and 7 may be two codes, or one that a spreadsheet has shortened."""
    first: dict[float, str] = {}
    for label in () if are_measurements(labels) else labels:
        number = as_number(label)
        usual = label if number is None else first.setdefault(number, label)
        if spelling_key(usual) != spelling_key(label):
            logger.warning(
                f"{summary.lines_of(labels[label], files)}: {excerpt(label)} and {excerpt(usual)} "
                "are two labels. If not, spell them alike."
            )
            return


def report(data_path: DataPath, files: list[Path], store: TokenStore, max_length: int) -> None:
    losses = summary.skipped_as_empty(files, store)
    if not len(store.ends):
        raise summary.nothing_to_learn(data_path, files, store, losses)
    _refuse_wrong_layout(data_path, store)
    unread = "".join(f"; {text}" for text in summary.unread_fields(store))
    logger.info(f"{data_path}: {describe(store, max_length)}{unread}.")
    labels = counts_of(store, "labels")
    if len(labels) > _LABELS_SHOWN:
        logger.info(f"{data_path}: {_label_counts(labels, len(labels))}.", extra=LOG_ONLY)
    for loss in losses:
        logger.warning(f"{data_path}: {loss}")
    if store.summary["kept"] == 1 and len(store.ends) > _FEW_RECORDS:
        logger.warning(f"{data_path}: it is read as one sentence. Put a blank line after each.")
    summary.report_notes(data_path, files, store)
    _warn_of_equal_numbers(files, labels)
