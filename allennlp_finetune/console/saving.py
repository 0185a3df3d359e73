"""Shows how far a long save has come."""

from contextlib import contextmanager
from typing import Callable, Iterator, Optional

from allennlp.common import Tqdm

from allennlp_finetune.console.screen import pinned_bar


@contextmanager
def saving(what: str, total_bytes: Optional[int] = None) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each count of bytes. A quick save shows nothing."""
    run_bar, written = pinned_bar(), 0
    if run_bar is None:
        options = {"unit": "B", "unit_scale": True, "delay": 2, "leave": False}
        with Tqdm.tqdm(desc=what, total=total_bytes, **options) as bar:
            yield bar.update
        return

    def advance(count: int) -> None:
        nonlocal written
        written += count
        run_bar.set_postfix_str(f"{what}, {written / 1e6:,.0f} MB", refresh=False)
        run_bar.update(0)

    yield advance
