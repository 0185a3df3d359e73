"""Learning-rate curves, as pure functions of the step."""

import math


def cosine_factor(step: int, total_steps: int, warmup_steps: int, floor: float) -> float:
    """The share of the full rate for the update numbered `step`, counted from 1.

    It rises in a line to 1 at `warmup_steps`, falls along a half cosine to `floor` over the rest
    of `total_steps`, and stays there.
    """
    if step <= warmup_steps:
        return step / warmup_steps
    progress = min(1.0, (step - 1 - warmup_steps) / max(1, total_steps - warmup_steps))
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
