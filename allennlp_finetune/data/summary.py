"""Tells the log what a corpus holds and what was left out, and refuses one with no target."""

import itertools
import json
import logging
import re
from collections import Counter
from pathlib import Path
from typing import Iterator, Sequence

from allennlp_finetune.data import unknown
from allennlp_finetune.data.cache import TokenStore
from allennlp_finetune.data.errors import DataError, data_error, excerpt
from allennlp_finetune.data.files import DataPath, Listing, identity, suffix_of
from allennlp_finetune.data.notes import OBSTACLES, Count, Tally, counts_in
from allennlp_finetune.data.packing import Counts, Layout

logger = logging.getLogger(__name__)

_FILES_NAMED = 10
_CHARACTERS_NAMED = 50
_FEW_UNKNOWN = 0.01


def _places(tally: Tally, files: list[Path]) -> str:
    places = [
        ", ".join([str(files[index]), *(f"line {line}" for _, line in lines)])
        for index, lines in itertools.groupby(tally.places, lambda place: place[0])
    ]
    return "; ".join(places + ["and more"] * (tally.count > len(tally.places)))


def lines_of(count: Count, files: list[Path]) -> str:
    return _places(Tally(*count), files)


def error_at(count: Count, files: list[Path], problem: str) -> DataError:
    """At the first place of what was counted."""
    index, line = count.places[0]
    return data_error(files[index], line, problem)


def _some(names: Sequence[object]) -> str:
    rest = len(names) - _FILES_NAMED
    return ", ".join(map(str, names[:_FILES_NAMED])) + (f", and {rest:,} more" if rest > 0 else "")


def _loss(files: list[Path], tally: Tally, noun: str, what: str, advice: str = "") -> str:
    subject = f"{tally.count:,} {noun}{'s were' if tally.count > 1 else ' was'}"
    return f"{subject} {what} ({_places(tally, files)}){advice}."


def skipped_as_empty(files: list[Path], store: TokenStore) -> list[str]:
    tally = Tally(*store.summary["empty"])
    return [_loss(files, tally, "record", "skipped as empty")] if tally.count else []


def unread_fields(store: TokenStore) -> list[str]:
    names = store.summary["unused_fields"]
    return [f"fields not read: {', '.join(map(excerpt, names))}"] if names else []


def _losses(files: list[Path], store: TokenStore, counts: Counts, max_length: int) -> list[str]:
    too_short = f"Raise the reader's 'max_length' from {max_length}"
    # A chat may give several documents, of which only the later ones are too long.
    unit = "record" if len(store.ends) == store.summary["kept"] else "row"
    causes = [
        (counts.without_target, unit, "skipped with no completion or assistant turn to learn", ""),
        (counts.too_long, unit, "skipped because the prompt alone fills a row", f". {too_short}"),
        (
            counts.truncated,
            "prompt" if counts.max_target_length else unit,
            f"truncated by {counts.tokens_cut_off:,} tokens",
            f". {too_short}",
        ),
        (
            counts.truncated_targets,
            "completion",
            f"truncated by {counts.targets_cut_off:,} tokens",
            f". Raise the reader's 'max_target_length' from {counts.max_target_length}",
        ),
    ]
    return skipped_as_empty(files, store) + [_loss(files, *one) for one in causes if one[0].count]


def report_files(data_path: DataPath, listing: Listing) -> None:
    if listing.about:
        logger.info(f"Skipping {_some(listing.about)}; name a file by itself if it is data.")
    if listing.left_out:
        names = _some([f"{file} ({why})" for file, why in listing.left_out.items()])
        logger.warning(
            f"{data_path}: left out {names}. To read a file, name it in a list of paths."
        )
    # Shards are often numbered in place of a suffix.
    kinds = Counter(re.sub(r"\d+", "N", suffix_of(file)) for file in listing.swept_up)
    if len(kinds) > 1:
        counts = _some([f"{n:,} {suffix or 'with no suffix'}" for suffix, n in kinds.items()])
        logger.warning(
            f"{data_path}: several kinds of file ({counts}) are read as data. If some are not, "
            "narrow the path with a glob."
        )
    times = Counter(map(identity, listing.files))
    if repeated := [file for file in dict.fromkeys(listing.files) if times[identity(file)] > 1]:
        logger.warning(f"{data_path}: read more than once, as listed: {_some(repeated)}.")


def _unknown_share(store: TokenStore) -> tuple[Count, float]:
    counts = counts_in(store.summary, unknown.GROUP)
    tokens = counts.get("tokens", Count(0, []))
    return tokens, tokens.times and tokens.times / counts["of"].times


def obstacles_to_training(files: list[Path], store: TokenStore) -> Iterator[DataError]:
    """Such data can be scored, but no model can learn from it what it says."""
    tokens, share = _unknown_share(store)
    if share > 0.5:
        yield error_at(
            tokens,
            files,
            f"the tokenizer has no token for this text, and {share:.0%} of all tokens are its "
            "unknown one. Choose a 'model_name' for this language, such as a multilingual one.",
        )
    if unwritable := counts_in(store.summary, "unwritable"):
        listed = json.dumps(list(unwritable)[:_CHARACTERS_NAMED], ensure_ascii=False)
        rest = len(unwritable) - _CHARACTERS_NAMED
        yield error_at(
            next(iter(unwritable.values())),
            files,
            "the completion has characters that the tokenizer lacks, so the model could never "
            f"write it. Add {listed}{f' and {rest:,} more' * (rest > 0)} to 'added_tokens', in the "
            "reader and the model, or choose a model for this language.",
        )
    joined = counts_in(store.summary, "answers").get("joined")
    if joined and 2 * joined.times > store.summary["kept"]:
        yield error_at(
            joined,
            files,
            "most completions have line breaks, which the tokenizer lacks, so the model could "
            'never write them. Put a space or a mark such as " | " in their place, or choose a '
            "model that has them, such as BART.",
        )
    for problem, count in counts_in(store.summary, OBSTACLES).items():
        yield error_at(count, files, problem)


def report_notes(data_path: DataPath, files: list[Path], store: TokenStore) -> None:
    if (held_out := Tally(*store.summary["held_out"])).count:
        what = "left out of training, since the validation or test data has the same input"
        logger.info(f"{data_path}: {_loss(files, held_out, 'record', what)}")
    tokens, share = _unknown_share(store)
    if tokens.times:
        logger.log(
            logging.WARNING if share > _FEW_UNKNOWN else logging.INFO,
            f"{data_path}: the tokenizer lacks some of the text, so {tokens.times:,} tokens "
            f"({share:.2%}) are its unknown one ({lines_of(tokens, files)}).",
        )
    for index, remark in store.summary["remarks"][:_FILES_NAMED]:
        logger.info(f"{files[index]}: {remark}")
    for text, (count, places) in store.summary["warnings"].items():
        where = _places(Tally(count, places), files)
        if count == 1:
            logger.warning(f"{where}: {text} (1 record)")
        else:
            logger.warning(f"{data_path}: {text} ({count:,} records: {where})")


def nothing_to_learn(
    data_path: DataPath, files: list[Path], store: TokenStore, losses: list[str]
) -> DataError:
    report_notes(data_path, files, store)
    if store.summary["records"] and not store.summary["kept"]:
        losses = [
            f"Of its {store.summary['records']} documents, none falls on this side of the "
            "split, where all with the same input go together. Change 'validation_fraction', or "
            "for plain text choose a smaller 'document'. 'allow_overlap' splits by place alone."
        ]
    cause = " ".join(losses) or "It is empty, or has only blank lines or a header."
    return data_error(data_path, None, f"there is nothing to learn from or to score. {cause}")


def _documents(store: TokenStore) -> str:
    return f"{store.summary['kept']:,} {' and '.join(store.summary['kinds'])} documents"


def _sizes(store: TokenStore, counts: Counts, rows: int, max_length: int) -> str:
    tokens = f"{store.token_count:,} tokens, {counts.targets:,} targets"
    beside = f" + {counts.max_target_length}" if counts.max_target_length else ""
    return f"{tokens}, {rows:,} rows of up to {max_length}{beside}"


def describe(store: TokenStore, layout: Layout, max_length: int) -> str:
    return f"{_documents(store)}, {_sizes(store, layout.count(), len(layout), max_length)}"


def report(
    data_path: DataPath, files: list[Path], store: TokenStore, layout: Layout, max_length: int
) -> None:
    counts, rows, summary = layout.count(), len(layout), store.summary
    losses = _losses(files, store, counts, max_length)
    if not counts.targets:
        raise nothing_to_learn(data_path, files, store, losses)
    details = [f"{'see below for what was' if losses else 'nothing'} truncated or skipped"]
    if len(store.ends) > summary["kept"]:
        extra = len(store.ends) - summary["kept"]
        details.append(
            f"replies take {extra:,} more row{'s' * (extra > 1)} to keep their own context"
        )
    if empty := counts_in(summary, "answers").get("empty"):
        if empty.times == summary["records"]:
            problem = "this completion is empty, and so are all others. Check 'completion_key'."
            raise error_at(empty, files, problem)
        details.append(f"an empty completion, which is an answer too, in {empty.times:,}")
    details += unread_fields(store)
    positions = rows * (max_length + counts.max_target_length)
    logger.info(
        f"{data_path}: {_documents(store)} in {len(files):,} file{'s' * (len(files) > 1)}, "
        f"{_sizes(store, counts, rows, max_length)} "
        f"({1 - counts.tokens / positions:.1%} padding at that length); "
        f"{'; '.join(details)}."
    )
    for loss in losses:
        logger.warning(f"{data_path}: {loss}")
    report_notes(data_path, files, store)
