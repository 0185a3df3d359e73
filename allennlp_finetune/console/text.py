"""Text for a terminal."""

import re
from typing import Iterable, Mapping

_METRICS_ON_A_LINE = 4


def printable(text: str) -> str:
    """Data must not move the cursor or recolour the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs(4).split("\n")))


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def describe_metrics(metrics: Mapping[str, object], first: Iterable[str]) -> str:
    """`first`, the loss, and then the model's others as far as a line has room."""
    numbers = {name: v for name, v in metrics.items() if isinstance(v, (int, float))}
    others = (name for name in numbers if not re.match(r"_|tokens|.*_memory_MB", name))
    names = [name for name in dict.fromkeys([*first, "loss", *others]) if name in numbers]
    return ", ".join(f"{name} {number(numbers[name])}" for name in names[:_METRICS_ON_A_LINE])
