"""Tells the log what a corpus holds and what was left out, and refuses one with no target."""

import logging
from pathlib import Path
from typing import Any

from allennlp_finetune.data.cache import TokenStore
from allennlp_finetune.data.corpus import Tally
from allennlp_finetune.data.errors import data_error
from allennlp_finetune.data.packing import Counts

logger = logging.getLogger(__name__)


def _losses(files: list[Path], store: TokenStore, counts: Counts, max_length: int) -> list[str]:
    too_short = f"Raise the reader's 'max_length' from {max_length}"
    causes = [
        (Tally(*store.summary["empty"]), "skipped as empty", ""),
        (counts.without_target, "skipped with no completion or assistant turn to learn", ""),
        (counts.too_long, "skipped because the prompt alone fills a row", f". {too_short}"),
        (counts.truncated, f"truncated by {counts.tokens_cut_off:,} tokens", f". {too_short}"),
    ]
    return [
        f"{tally.count:,} record{'s were' if tally.count > 1 else ' was'} {what} ("
        + "; ".join(f"{files[index]}, line {line}" for index, line in tally.places)
        + ("; and more" if tally.count > len(tally.places) else "")
        + f"){advice}."
        for tally, what, advice in causes
        if tally.count
    ]


def report(
    data_path: Any, files: list[Path], store: TokenStore, counts: Counts, rows: int, max_length: int
) -> None:
    losses = _losses(files, store, counts, max_length)
    if not counts.targets:
        if store.summary["records"] and not len(store.ends):
            losses = [
                f"Of its {store.summary['records']} documents, none falls on this side of the "
                "split. Change 'validation_fraction', or choose a smaller 'document'."
            ]
        cause = " ".join(losses) or "It is empty, or has only blank lines or a header."
        raise data_error(data_path, None, f"there is nothing to learn from or to score. {cause}")
    logger.info(
        f"{data_path}: {len(store.ends):,} {store.summary['kind']} documents in {len(files):,} "
        f"file{'s' * (len(files) > 1)}, {store.token_count:,} tokens, {counts.targets:,} targets, "
        f"{rows:,} rows of up to {max_length} ({1 - counts.tokens / (rows * max_length):.1%} "
        f"padding at that length); {'see below for what was' if losses else 'nothing'} "
        "truncated or skipped."
    )
    for loss in losses:
        logger.warning(f"{data_path}: {loss}")
