"""One training step: accumulate the gradient, update the weights, tell the callbacks."""

import math
import time
from contextlib import nullcontext
from typing import TYPE_CHECKING, ContextManager, NamedTuple, Optional

import torch
from allennlp.models import Model
from torch import Tensor

from allennlp_finetune.shards import gathered
from allennlp_finetune.training.loop import gradients
from allennlp_finetune.training.loop.batches import MicroBatch, Step
from allennlp_finetune.training.loop.divergence import diverged
from allennlp_finetune.training.loop.schedules import highest_rate
from allennlp_finetune.training.loop.seeding import derive_seed, seed_everything
from allennlp_finetune.training.loop.weighting import (
    StepWeights,
    Totals,
    batch_weight,
    input_tokens,
)
from allennlp_finetune.training.parallel import workers
from allennlp_finetune.training.unfreeze import current_stage
from allennlp_finetune.transfer import Number

if TYPE_CHECKING:
    from allennlp_finetune.training.trainer import FinetuneTrainer

Outputs = dict[str, Tensor]
_STOCK_PENALTY = Model.get_regularization_penalty


class Accumulated(NamedTuple):
    outputs: list[Outputs]
    totals: Totals
    #: The gradients times this are the mean over all of the step's targets.
    factor: float
    #: Of the gradients before that factor, if nothing changes them until they are clipped.
    norm: Optional[float] = None


def forward(trainer: "FinetuneTrainer", batch: MicroBatch, for_training: bool) -> Outputs:
    scope = workers.outside_process_group() if batch.is_shared else nullcontext()
    with scope, trainer._frozen_cache.serving(), trainer._autocast():
        return trainer.batch_outputs(batch.tensors, for_training=for_training)


def _seed(trainer: "FinetuneTrainer", batch: MicroBatch) -> None:
    seed, number = trainer.progress.seed, trainer._total_batches_completed + 1
    worker = None if batch.is_shared else workers.rank()
    seed_everything(seed, number, batch.position, batch.number, worker)
    if hasattr(trainer.model, "mask_seed"):
        trainer.model.mask_seed = derive_seed(seed, number)


def _forward_and_backward(
    trainer: "FinetuneTrainer", batch: MicroBatch, weights: StepWeights
) -> Outputs:
    _seed(trainer, batch)
    with trainer._table_rows.sparse_lookups():
        outputs = forward(trainer, batch, for_training=True)
    if outputs.get("loss") is None:
        raise RuntimeError("The model's output has no 'loss', so it cannot train.")
    factor = weights.add(outputs["loss"], batch_weight(batch.tensors, outputs) * batch.share)
    # A hook applies the factor, so that it also holds where a callback runs the backward pass.
    outputs["loss"] = outputs["loss"].float().clone()
    outputs["loss"].register_hook(lambda gradient: gradient * factor)

    backward_called = False
    for callback in trainer._callbacks:
        backward_called |= bool(callback.on_backward(trainer, outputs, backward_called))
    if not backward_called:
        trainer.backward(outputs["loss"])

    if not trainer._speedups:
        return outputs
    # Kept through the next forward pass, the graph's many small nodes would leave the freed
    # activations' memory in pieces too small to use again.
    return {key: v.detach() if torch.is_tensor(v) else v for key, v in outputs.items()}


def accumulate(trainer: "FinetuneTrainer", step: Step) -> Accumulated:
    trainer.optimizer.zero_grad()
    last = step.batches[-1]
    weights, outputs = StepWeights(last.position + 1, step.likely_weight), []
    for batch in step.batches:
        scope: ContextManager[None] = (
            nullcontext() if batch is last else trainer._parallel.no_sync()
        )
        with scope:
            outputs.append(_forward_and_backward(trainer, batch, weights))
    tokens = sum(input_tokens(batch.tensors) * batch.share for batch in step.batches)
    knows_norm = trainer._folds_gradient_factor and not _has_regularizer(trainer)
    census = [] if step.upcoming is None else step.upcoming.of_this_worker()
    own = [_squared_norm_share(trainer) if knows_norm else 0.0, *census]
    totals, factor = weights.finish(tokens, own)
    square, *census = weights.totals_of_others
    if step.upcoming is not None:
        step.upcoming.totals = census
    if not math.isfinite(totals.weighted_loss):
        raise diverged(trainer, "The loss", trainer._total_batches_completed + 1)
    return Accumulated(outputs, totals, factor, square**0.5 if knows_norm else None)


def _has_regularizer(trainer: "FinetuneTrainer") -> bool:
    is_overridden = type(trainer.model).get_regularization_penalty is not _STOCK_PENALTY
    return is_overridden or getattr(trainer.model, "_regularizer", None) is not None


def _squared_norm_share(trainer: "FinetuneTrainer") -> Number:
    if trainer._scaler is not None:
        trainer._scaler.unscale_(trainer.optimizer)
    return trainer._parallel.squared_norm_share(gradients.gradient_values(trainer.model))


def update(trainer: "FinetuneTrainer", accumulated: Accumulated) -> Optional[float]:
    """Normalise, clip, set the rates and step. Returns the gradient's norm, if it is asked for."""
    number, scaler = trainer._total_batches_completed + 1, trainer._scaler
    penalty = trainer.model.get_regularization_penalty()
    if penalty is None and trainer._folds_gradient_factor:
        trainer._gradient_factor = accumulated.factor
    else:
        gradients.scale(gradients.gradient_values(trainer.model), accumulated.factor)
    if penalty is not None:
        gradients.add_penalty(trainer.model, penalty if scaler is None else scaler.scale(penalty))
        accumulated.totals.penalty = gathered(penalty).item()
    trainer.progress.has_penalty = penalty is not None

    trainer._gradient_norm = accumulated.norm
    norm = trainer.rescale_gradients()
    trainer.clip_gradient()
    for scheduler in (trainer._learning_rate_scheduler, trainer._momentum_scheduler):
        if scheduler is not None:
            scheduler.step_batch(number)
    if scaler is None:
        trainer._table_rows.step(trainer.optimizer)
    else:
        # A finite norm spares the scaler its own wait, to see whether anything overflowed.
        if accumulated.norm is not None and math.isfinite(accumulated.norm):
            trainer.optimizer.step()
        else:
            scaler.step(trainer.optimizer)
        scaler.update()
    if trainer._moving_average is not None:
        trainer._moving_average.apply(number)

    trainer._batches_in_epoch_completed += 1
    trainer._total_batches_completed += 1
    return norm


def rescale(trainer: "FinetuneTrainer") -> Optional[float]:
    """Check the gradients, and apply the step's factor and `grad_norm` in one pass over them."""
    factor, trainer._gradient_factor = trainer._gradient_factor, 1.0
    norm, trainer._gradient_norm = trainer._gradient_norm, None
    scaler, limit = trainer._scaler, trainer._grad_norm
    if norm is None:
        norm = workers.total([_squared_norm_share(trainer)])[0] ** 0.5
    norm *= factor
    if not math.isfinite(norm):
        named = ((name, weight.grad) for name, weight in trainer.model.named_parameters())
        culprit = trainer._parallel.first_non_finite(named)
        # A scaler finds its scale by overflowing now and then, and skips those steps.
        if culprit and scaler is not None and scaler.get_scale() > 1:
            return None
        what = f"The gradient of {culprit}" if culprit else "The gradient's norm"
        raise diverged(trainer, what, trainer._total_batches_completed + 1)
    if not isinstance(limit, bool):
        factor *= min(1.0, limit / (norm + 1e-6))
    can_fuse = trainer._is_adam_fused and scaler is None and trainer._grad_clipping is None
    if can_fuse and trainer._folds_gradient_factor and factor:
        # The kernel divides by this as it reads each gradient, which saves even that pass.
        trainer.optimizer.grad_scale = None if factor == 1 else torch.tensor(1 / factor)
    else:
        gradients.scale(gradients.gradient_values(trainer.model), factor)
    return None if limit is False else norm


def notify(
    trainer: "FinetuneTrainer", step: Step, accumulated: Accumulated, norm: Optional[float]
) -> None:
    progress, totals = trainer.progress, accumulated.totals
    totals.seconds = time.perf_counter() - step.started_at
    progress.add_step(totals, highest_rate(trainer.optimizer), current_stage(trainer))
    metrics = {**trainer.model.get_metrics(reset=False), **progress.describe(totals)}
    metrics["batch_loss"] = totals.loss
    if progress.has_penalty:
        metrics["batch_reg_loss"] = totals.penalty
    trainer._progress_bar.show_step(trainer._total_batches_completed, metrics)
    for callback in trainer._callbacks:
        # The others still hear of the step, so that the checkpoint saved on the way out is whole.
        with trainer._stops.deferring_errors():
            callback.on_batch(
                trainer,
                [batch.tensors for batch in step.batches],
                accumulated.outputs,
                metrics,
                trainer._epochs_completed,
                trainer._batches_in_epoch_completed,
                is_training=True,
                is_primary=trainer._primary,
                batch_grad_norm=norm,
            )
    # A zeroed gradient would let momentum move a weight that a recovered run leaves alone.
    trainer.model.zero_grad(set_to_none=True)
