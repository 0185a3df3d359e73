"""Tells the log which labels the data has, and refuses or warns where they cannot be meant."""

import logging
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from allennlp_finetune.console import LOG_ONLY
from allennlp_finetune.data import summary
from allennlp_finetune.data.cache import TokenStore
from allennlp_finetune.data.errors import data_error, excerpt
from allennlp_finetune.data.files import DataPath
from allennlp_finetune.data.records import fold
from allennlp_finetune.modeling.tasks.example import are_measurements, as_number

logger = logging.getLogger(__name__)

_LABELS_SHOWN = 20
_FEW_RECORDS = 3


class Seen(NamedTuple):
    """How often something occurs, and where it first does."""

    times: int
    file_index: int
    line: int


def counts_of(store: TokenStore, group: str) -> dict[str, Seen]:
    return {name: Seen(*seen) for name, seen in store.summary["counts"].get(group, {}).items()}


def _is_tagged(store: TokenStore) -> bool:
    return store.summary["kinds"] == ["tagged"]


def _label_counts(labels: dict[str, Seen], most: int) -> str:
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
    words = sum(seen.times for seen in counts_of(store, "labels").values())
    windows = f", in {rows:,} rows of up to {max_length}" if rows > records else ""
    return f"{records:,} sentences, {words:,} words, {tokens:,} tokens{windows}"


def describe(store: TokenStore, max_length: int) -> str:
    labels = counts_of(store, "labels")
    return f"{_sizes(store, max_length)}; {_label_counts(labels, _LABELS_SHOWN)}"


def _refuse_misreadings(data_path: DataPath, store: TokenStore) -> None:
    records, labels = store.summary["kept"], counts_of(store, "labels")
    if records <= _FEW_RECORDS:
        return
    if _is_tagged(store) and sum(seen.times for seen in labels.values()) == records:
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


def _warn_of_odd_labels(files: list[Path], store: TokenStore) -> None:
    labels = counts_of(store, "labels")

    def warn(label: str, text: str) -> None:
        logger.warning(f"{files[labels[label].file_index]}, line {labels[label].line}: {text}")

    if are_measurements(labels):
        return
    alike = defaultdict(list)
    for label in sorted(labels, key=lambda label: -labels[label].times):
        number = as_number(label)
        spelling = fold(unicodedata.normalize("NFKC", label)).rstrip(".")
        alike[spelling if number is None else number].append(label)
    for usual, rare, *_ in [group for group in alike.values() if group[1:]][:_FEW_RECORDS]:
        warn(
            rare, f"{excerpt(rare)} and {excerpt(usual)} are two labels. If not, spell them alike."
        )
    if _is_tagged(store):
        if labels and None not in map(as_number, labels):
            warn(
                next(iter(labels)),
                "the tags are numbers, so no spans are scored. Write them as names, such as B-PER.",
            )
        return
    for label in labels:
        parts = [part.strip() for part in re.split(r"[|,;]", label)]
        if parts[1:] and any(part in labels for part in parts):
            advice = "If it lists several, set the reader's 'label_delimiter'."
            warn(label, f"{excerpt(label)} is read as one label. {advice}")
            return


def report(data_path: DataPath, files: list[Path], store: TokenStore, max_length: int) -> None:
    losses = summary.skipped_as_empty(files, store)
    if not len(store.ends):
        raise summary.nothing_to_learn(data_path, files, store, losses)
    _refuse_misreadings(data_path, store)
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
    _warn_of_odd_labels(files, store)
