"""The error for a loss, a gradient or a weight that is not finite."""

import torch
from allennlp.training import GradientDescentTrainer

from allennlp_finetune.training.loop.schedules import highest_rate


class NonFiniteError(FloatingPointError):
    """Training has diverged. No checkpoint holds the values."""


def diverged(trainer: GradientDescentTrainer, what: str, step: int) -> NonFiniteError:
    causes = [f"a rate that is too high (it is {highest_rate(trainer.optimizer)})"]
    if isinstance(trainer._grad_norm, bool):
        causes.append("no clipping (set grad_norm: 1.0)")
    if trainer._use_amp or any(p.dtype == torch.float16 for p in trainer.model.parameters()):
        causes.insert(0, "overflow in fp16 (use precision: 'bf16' on float32 weights)")
    if step == 1 and "loss" in what:
        causes.insert(0, "broken weights or inputs, since nothing has been updated yet")
    return NonFiniteError(
        f"{what} is not finite at step {step} (epoch {trainer._epochs_completed}). The likely "
        f"cause is {', or '.join(causes)}. Earlier checkpoints are intact."
    )
