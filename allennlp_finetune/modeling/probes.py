"""Finds out on a few tokens what a model really does, in place of a list of model names."""

import inspect
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Iterator, Optional

import torch
import transformers
from allennlp.common.checks import ConfigurationError
from torch import Tensor


@dataclass(frozen=True)
class Traits:
    #: Why the loss needs the model's full logits, or None where projection and loss can be fused.
    unfusable_because: Optional[str]
    #: The model's own loss has a term beside cross-entropy, such as a router's balance.
    has_extra_loss: bool
    #: Restarted `position_ids` hide packed records from one another.
    isolates_records: bool
    #: Options for every forward pass in training.
    forward_options: dict[str, Any]


@contextmanager
def hooked(handle: Any) -> Iterator[None]:
    try:
        yield
    finally:
        handle.remove()


def hidden_before_output(transformer: Any, inputs: dict[str, Any]) -> list[Tensor]:
    """Run the model, and take what its output projection is given instead of projecting it."""
    taken: list[Tensor] = []

    def take(module: Any, args: tuple[Tensor]) -> Tensor:
        taken.append(args[0])
        return args[0][:, :0].detach()

    with hooked(transformer.get_output_embeddings().register_forward_pre_hook(take)):
        transformer(**inputs)
    return taken


def _agree(first: Tensor, second: Tensor) -> bool:
    tolerance = max(1e-4, 8 * torch.finfo(first.dtype).eps) * float(first.abs().max())
    return first.shape == second.shape and float((first - second).abs().max()) <= tolerance


def _why_unfusable(transformer: Any, inputs: dict[str, Any], logits: Tensor) -> Optional[str]:
    output = transformer.get_output_embeddings()
    if type(output) is not torch.nn.Linear or output.out_features != logits.size(-1):
        return "its output layer is not one plain Linear"
    # Ordinary logits are too small to show a soft cap.
    ramp = torch.linspace(-100, 100, logits.size(-1)).to(logits).expand_as(logits).contiguous()
    with hooked(output.register_forward_hook(lambda *_: ramp.clone())):
        if not torch.equal(transformer(**inputs).logits, ramp):
            return "it caps, scales or shifts the logits after its output layer"
    try:
        taken = hidden_before_output(transformer, inputs)
    except (RuntimeError, IndexError, ValueError):
        taken = []
    if len(taken) != 1 or not _agree(output(taken[0]), logits):
        return "its logits are not one projection of its hidden states"
    return None


def _has_extra_loss(transformer: Any, inputs: dict[str, Any]) -> bool:
    ids = inputs["input_ids"]
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # GPT-2 warns about a loss that we never train on
    try:
        result = transformer(**inputs, labels=ids)
    finally:
        transformers.logging.set_verbosity(verbosity)
    if getattr(result, "aux_loss", None) is not None:
        return True
    logits = result.logits[0].float()
    # Some models shift the labels and some expect them shifted; neither is an extra term.
    plain = (
        torch.nn.functional.cross_entropy(logits[:-1], ids[0, 1:]),
        torch.nn.functional.cross_entropy(logits, ids[0]),
    )
    return not any(_agree(result.loss.reshape(()).to(result.logits), loss) for loss in plain)


def _influence(transformer: Any, inputs: dict[str, Any], watched: slice) -> Tensor:
    """Which input positions the logits at `watched` depend on at all, by their gradient."""
    embedded: list[Tensor] = []

    def watch(module: Any, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with torch.enable_grad():
        with hooked(transformer.get_input_embeddings().register_forward_hook(watch)):
            logits = transformer(**inputs).logits[:, watched].float()
        (gradient,) = torch.autograd.grad(logits.square().sum(), embedded[0])
    return gradient.reshape(inputs["input_ids"].numel(), -1).ne(0).any(1)


def _isolates_records(transformer: Any, inputs: dict[str, Any]) -> bool:
    if "position_ids" not in inspect.signature(transformer.forward).parameters:
        return False
    ids = inputs["input_ids"]
    half = ids.size(1) // 2
    packed = {**inputs, "position_ids": torch.arange(half, device=ids.device).repeat(1, 2)}
    if _influence(transformer, packed, slice(half, None))[:half].any():
        return False
    alone = transformer(**{**inputs, "input_ids": ids[:, half:]}).logits
    return _agree(alone, transformer(**packed).logits[:, half:])


def probe(transformer: Any, objective: str, token_ids: list[int]) -> Traits:
    """`token_ids` is an even number of ordinary tokens."""
    options: dict[str, Any] = {"return_dict": True}
    accepted = inspect.signature(transformer.forward).parameters
    if objective == "causal" and ("use_cache" in accepted or "kwargs" in accepted):
        options["use_cache"] = False
    inputs = {"input_ids": torch.tensor([token_ids], device=transformer.device), **options}
    was_training = transformer.training
    transformer.eval()
    with torch.no_grad():
        if objective == "causal" and _influence(transformer, inputs, slice(0, -1))[-1]:
            raise ConfigurationError(
                f"The objective is 'causal', but {type(transformer).__name__} sees later tokens, "
                "so it would learn to copy its targets. Use objective: 'masked', or for a "
                "BERT-like model config_overrides: {is_decoder: true}."
            )
        reason = _why_unfusable(transformer, inputs, transformer(**inputs).logits)
        has_extra_loss = _has_extra_loss(transformer, inputs)
        isolates = objective == "causal" and _isolates_records(transformer, inputs)
    transformer.train(was_training)
    if has_extra_loss:
        reason = "its own loss has an extra term, which training adds"
    return Traits(reason, has_extra_loss, isolates and not has_extra_loss, options)
