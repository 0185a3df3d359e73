"""Refuses a precision, an attention or an optimizer that the run's devices cannot use."""

import torch
from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.training import GradientDescentTrainer
from allennlp.training.callbacks.log_writer import LogWriterCallback
from torch import Tensor

from allennlp_finetune.modeling import attention_kernels
from allennlp_finetune.modeling.base import TransformerModel
from allennlp_finetune.modeling.placement import is_empty
from allennlp_finetune.shards import gathered, is_split
from allennlp_finetune.training.optimizer import inner_optimizers, step_on_stand_in
from allennlp_finetune.training.parallel.fsdp import FullySharded


def _groups(optimizer: torch.optim.Optimizer) -> list[JsonDict]:
    return [group for inner in inner_optimizers(optimizer) for group in inner.param_groups]


def _check_loss_scaling(trainer: GradientDescentTrainer) -> None:
    trained = (w for group in _groups(trainer.optimizer) for w in group["params"])
    if trainer._scaler is not None and any(w.dtype == torch.float16 for w in trained):
        raise ConfigurationError(
            "The trainer's precision is fp16, which scales gradients in float32, but weights in "
            "float16 would train. Remove the model's 'dtype', or train a 'lora' adapter."
        )


def _check_attention(trainer: GradientDescentTrainer, model: TransformerModel) -> None:
    """It would otherwise give way to the usual attention, as it does in prediction."""
    name = attention_kernels.wanted_by(model.transformer)
    if attention_kernels.needs_gpu(name) and trainer.cuda_device.type != "cuda":
        raise ConfigurationError(
            f"'attn_implementation' is {name!r}, which trains only on a GPU. Remove the key."
        )
    is_lowered = trainer._use_amp or getattr(trainer, "_precision", "fp32") != "fp32"
    if (
        attention_kernels.needs_half(name)
        and model.recipe.dtype == torch.float32
        and not is_lowered
    ):
        raise ConfigurationError(
            f"'attn_implementation' is {name!r}, which has no float32. Set the trainer's "
            "precision: 'bf16'."
        )


def _works_on_shards(optimizer: torch.optim.Optimizer, like: Tensor) -> bool:
    """It must give what it gives on whole weights, and keep its state in the same rows."""
    from torch.distributed.tensor import distribute_tensor

    whole = torch.linspace(-1, 2, 2**14, device=like.device).view(128, 128).exp()
    try:
        expected, _ = step_on_stand_in(optimizer, whole.clone())
    except (KeyError, RuntimeError):  # it makes its state up front, as Adagrad does
        return type(optimizer).__module__ == "allennlp.training.optimizers"
    try:
        split = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
        found, state = step_on_stand_in(optimizer, split)
    except Exception:  # any optimizer may be here, and it may raise anything
        return False
    tensors = (value for value in state if value.dim())
    is_by_rows = all(is_split(one) and one.placements == like.placements for one in tensors)
    return is_by_rows and torch.allclose(gathered(found), expected, rtol=1e-6, atol=0)


def _check_sharded_optimizer(trainer: GradientDescentTrainer) -> None:
    for optimizer in inner_optimizers(trainer.optimizer):
        if not _works_on_shards(optimizer, next(trainer.model.parameters())):
            raise ConfigurationError(
                f"The optimizer {type(optimizer).__name__} needs whole weights, and under the "
                "'ddp_accelerator' fsdp each worker has some rows. Use 'adamw' or 'sgd'."
            )


def _check_sharded_logging(trainer: GradientDescentTrainer) -> None:
    """The first worker alone would read the weights, and wait for the others for ever."""
    for callback in (one for one in trainer._callbacks if isinstance(one, LogWriterCallback)):
        for key in ("should_log_parameter_statistics", "distribution_interval"):
            if getattr(callback, f"_{key}"):
                raise ConfigurationError(
                    f"{type(callback).__name__} has '{key}', which needs whole weights. Under the "
                    "'ddp_accelerator' fsdp, turn it off; `allennlp report` shows how parts move."
                )


def check_devices(trainer: GradientDescentTrainer) -> None:
    if is_empty(trainer.model):
        return  # it is only being planned
    _check_loss_scaling(trainer)
    if isinstance(trainer.model, TransformerModel):
        _check_attention(trainer, trainer.model)
    if isinstance(trainer._ddp_wrapped_model, FullySharded):
        _check_sharded_optimizer(trainer)
        _check_sharded_logging(trainer)
