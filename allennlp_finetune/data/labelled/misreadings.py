"""Refuses labels that cannot be what their author meant, by all the records of the files."""

import re
from pathlib import Path
from typing import Iterator, NamedTuple, Optional

from allennlp_finetune.data.errors import DataError, excerpt
from allennlp_finetune.data.notes import Count
from allennlp_finetune.data.summary import error_at, lines_of
from allennlp_finetune.modeling.tasks.example import as_number
from allennlp_finetune.modeling.tasks.spans import Scheme, is_outside

#: The text of a row that sums a table up.
TOTAL = re.compile(r"(?i)(grand |sub)?totals?:?|(sum|summe|gesamt|average|mean|count|合计|合計):?")
#: Texts are told apart by this many digests, which is enough to know that they are few.
TEXT_DIGESTS = 1024
# What spreadsheets, pandas and databases write for a value that is missing.
_MISSING = re.compile(r"#(N/A|[A-Z]+(/0)?[!?])|[nN]a[nN]|NaT|<NA>|\\N|NULL|null")
_MAY_BE_MISSING = re.compile(r"(?i)n/a|none|-+|\?+")
_MAY_BE_OUTSIDE = re.compile(r"(?i)0|others?|out(side)?|none|[-_]")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_RARE = 0.02
_FEWEST_RECORDS = 8
_IF_MEANT = "If it is a label, set the reader's 'exact_labels' to true."


class Labels(NamedTuple):
    files: list[Path]
    counts: dict[str, Count]
    records: int

    def error(self, label: str, problem: str) -> DataError:
        return error_at(self.counts[label], self.files, problem)


def _missing(labels: Labels, is_tagged: bool) -> Iterator[DataError]:
    words = [label for label in labels.counts if as_number(label) is None]
    for label, count in labels.counts.items():
        is_rare = not is_tagged and count.times <= _RARE * labels.records
        is_doubtful = _MAY_BE_MISSING.fullmatch(label) and is_rare
        is_among_numbers = words == [label] and len(labels.counts) > 2
        is_odd = is_among_numbers and (label == "NA" or _MAY_BE_MISSING.fullmatch(label))
        if _MISSING.fullmatch(label) or is_doubtful or is_odd:
            yield labels.error(
                label,
                f"the label is {excerpt(label)}, which stands for a missing value "
                f"({count.times:,} in all). Fill it in, or remove such records. {_IF_MEANT}",
            )


def _stray_tags(labels: Labels) -> Iterator[DataError]:
    scheme = Scheme(list(labels.counts))
    if scheme.marks_spans and scheme.strays:
        listed = "; ".join(
            f"{excerpt(tag)} in {lines_of(labels.counts[tag], labels.files)}"
            for tag in scheme.strays[:5]
        )
        example = next(tag for tag in labels.counts if scheme.parse(tag))
        yield labels.error(
            scheme.strays[0],
            f"the tags mark spans, as {excerpt(example)} does, but some are neither of that form "
            f"nor the letter O: {listed}. Correct them. To learn them as tags outside any span, "
            "set the reader's 'exact_labels' to true.",
        )
    usual = max(labels.counts, key=lambda tag: labels.counts[tag].times, default="")
    if labels.counts and None not in map(as_number, labels.counts):
        yield labels.error(
            next(iter(labels.counts)),
            "the tags are numbers, which mark no entities. Write them as names, such as B-PER and "
            "O. To learn them as they are, and score by accuracy, set the reader's "
            "'exact_labels' to true.",
        )
    elif not any(map(is_outside, labels.counts)) and _MAY_BE_OUTSIDE.fullmatch(usual):
        yield labels.error(
            usual,
            f"the commonest tag is {excerpt(usual)}. If it marks the words outside any entity, "
            "write the letter O in its place. To learn it as it is, set the reader's "
            "'exact_labels' to true.",
        )


def of_tags(labels: Labels) -> Iterator[DataError]:
    yield from _missing(labels, is_tagged=True)
    yield from _stray_tags(labels)


def _total(labels: Labels, totals: dict[str, Count]) -> Optional[tuple[str, Count]]:
    """A row that calls itself a total, or a last row with the only number among the labels."""
    numbers = [label for label in labels.counts if as_number(label) is not None]
    for label, count in totals.items():
        if labels.counts[label].times == count.times:
            return label, count
    if len(numbers) == 1 and labels.records >= _FEWEST_RECORDS:
        count = labels.counts[numbers[0]]
        if count.times == 1 and numbers[0] == list(labels.counts)[-1]:
            return numbers[0], count
    return None


def _thousands(labels: Labels) -> Iterator[DataError]:
    """As in 930 beside 1.028, where the dot is no decimal point."""
    dotted = list(filter(_THOUSANDS.fullmatch, labels.counts))
    others = [label.lstrip("-") for label in labels.counts if not _THOUSANDS.fullmatch(label)]
    if dotted and all(map(str.isdigit, others)) and max(map(len, others), default=0) == 3:
        yield labels.error(
            dotted[0],
            f"the label is {excerpt(dotted[0])}, and all those without a dot are whole numbers "
            "under 1000, so the dot seems to mark thousands. Save the numbers without it. If it is "
            "a decimal point, set the reader's 'exact_labels' to true.",
        )


def of_texts(labels: Labels, totals: dict[str, Count], text_count: int) -> Iterator[DataError]:
    names = list(labels.counts)
    are_many = len(names) > max(2 * text_count, labels.records / 2, _FEWEST_RECORDS - 1)
    if are_many and 2 * text_count < TEXT_DIGESTS and as_number(names[0]) is None:
        yield labels.error(
            names[0],
            f"the label is {excerpt(names[0])}. There are {len(names):,} different labels for "
            f"about {text_count:,} different texts, so the two columns seem to be swapped. Check "
            "the header, and the reader's 'text_key' and 'label_key'.",
        )
    yield from _missing(labels, is_tagged=False)
    yield from _thousands(labels)
    if total := _total(labels, totals):
        problem = f"this row, with the label {excerpt(total[0])}, seems to be a total. Remove it."
        yield error_at(total[1], labels.files, f"{problem} {_IF_MEANT}")
    for label in names:
        parts = [part.strip() for part in re.split(r"[|,;]", label)]
        if parts[1:] and as_number(parts[0]) is None and all(p in labels.counts for p in parts):
            yield labels.error(
                label,
                f"the label {excerpt(label)} seems to list several. Set the reader's "
                "'label_delimiter' to what separates them. If it is one label, set the reader's "
                "'exact_labels' to true.",
            )
