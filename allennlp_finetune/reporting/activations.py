"""What a forward pass keeps for the backward pass, counted where possible without any values."""

import logging
from contextlib import nullcontext

import torch
from allennlp.data import TensorDict
from allennlp.training import GradientDescentTrainer
from torch import Tensor

from allennlp_finetune.modeling import loading, loss
from allennlp_finetune.modeling.base import TransformerModel
from allennlp_finetune.modeling.model import TransformerLanguageModel
from allennlp_finetune.modeling.objectives import NO_TARGET, TokenBatch
from allennlp_finetune.modeling.placement import outermost_blocks
from allennlp_finetune.modeling.probes import hidden_before_output
from allennlp_finetune.modeling.quantization import layers_to_quantize
from allennlp_finetune.modeling.speedups import recomputing
from allennlp_finetune.shapes import shapes_only
from allennlp_finetune.transfer import to_device

logger = logging.getLogger(__name__)


class _Kept:
    """Counts each tensor once, with all its views, and leaves the weights out."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._weights = set(map(self._place, model.parameters()))
        self._owners: dict[int, Tensor] = {}

    @staticmethod
    def _place(tensor: Tensor) -> int:
        return id(tensor.untyped_storage()) if tensor.is_meta else tensor.data_ptr()

    def __call__(self, tensor: Tensor) -> None:
        owner = tensor if tensor._base is None else tensor._base
        if not owner.is_sparse and self._place(owner) not in self._weights:
            self._owners[self._place(owner)] = owner

    @property
    def bytes(self) -> int:
        return sum(owner.numel() * owner.element_size() for owner in self._owners.values())


def _stock_bytes(trainer: GradientDescentTrainer, batch: TensorDict) -> int:
    """Any other model may look at values, and so has a real pass on the host."""
    with recomputing.watching_kept(kept := _Kept(trainer.model)):
        trainer.batch_outputs(batch, for_training=True)
    return kept.bytes


def _traced_bytes(model: TransformerModel, inputs: dict[str, Tensor], on_cpu: bool) -> int:
    transformer, ids = model.transformer, inputs["input_ids"]
    is_language_model = isinstance(model, TransformerLanguageModel)
    is_checkpointing = loading.is_checkpointing(transformer)
    recomputes = is_language_model and on_cpu and model.is_fused and not is_checkpointing
    recomputes = recomputes and recomputing.pays(ids, model.training_objective.has_encoder)
    for part in transformer.modules():  # a checkpointed block would hide what it keeps
        if vars(part).get("gradient_checkpointing"):
            part.gradient_checkpointing = False
    inputs = to_device(dict(inputs), transformer.device)
    with (
        recomputing.watching_kept(kept := _Kept(model)),
        shapes_only() if transformer.device.type == "meta" else nullcontext(),
    ):
        with recomputing.cheap_layers(transformer) if recomputes else nullcontext():
            if is_language_model and model.is_fused:
                hidden_before_output(transformer, inputs)
            else:
                transformer(**inputs)
    return kept.bytes


def _by_widths(model: TransformerModel, positions: int) -> int:
    """For a model whose path depends on values: each linear layer's input and output."""
    weights = [layer.weight for layer in layers_to_quantize(model.transformer).values()]
    return sum(positions * sum(weight.shape) * weight.element_size() for weight in weights)


def _loss_bytes(model: TransformerLanguageModel, labels: Tensor, on_cpu: bool) -> int:
    targets = int((labels != NO_TARGET).sum())
    size = len(model.transformer.get_input_embeddings().weight)
    if not model.is_fused:  # all logits and their gradient, and three copies at the targets
        return 4 * size * (2 * labels.numel() + 3 * targets)
    # A GPU holds the probabilities beside the logits.
    return (4 if on_cpu else 10) * size * loss.chunk_rows(targets, size, on_cpu)


def activations_and_loss(
    trainer: GradientDescentTrainer, batch: TensorDict, on_cpu: bool, is_half: bool
) -> tuple[int, int]:
    """In bytes. One of our models must be empty, and is left in half precision if `is_half`."""
    model = trainer.model.train()
    if not isinstance(model, TransformerModel):
        return _stock_bytes(trainer, batch) // (1 + is_half), 0
    model._speed_up()
    if isinstance(model, TransformerLanguageModel):
        inputs, labels = model.prepare(TokenBatch(**batch))
        of_loss = _loss_bytes(model, labels, on_cpu)
    else:
        inputs, of_loss = model._inputs(batch["input_ids"], batch["attention_mask"].bool(), None), 0
    if is_half:
        model.transformer.bfloat16()
    is_checkpointing, positions = loading.is_checkpointing(model.transformer), inputs["input_ids"]
    try:
        kept = _traced_bytes(model, inputs, on_cpu)
    except Exception:  # any model may be here, and it may raise anything
        logger.warning("This model does not run without its weights, so the activations are rough.")
        kept = _by_widths(model, positions.numel())
    if is_checkpointing:  # each block's input, and all of one block while it runs again
        table = model.transformer.get_input_embeddings().weight
        blocks = max(1, len(outermost_blocks(model.transformer)))
        kept = blocks * positions.numel() * table[0].numel() * table.element_size() + kept // blocks
    return kept, of_loss
