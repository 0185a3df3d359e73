"""Scores text token by token, and fills in masks."""

from typing import Iterable

import torch
from allennlp.common.util import JsonDict
from allennlp.data import Batch, Instance
from allennlp.nn.util import move_to_device
from torch import Tensor

from allennlp_finetune.modeling.metrics import perplexity
from allennlp_finetune.modeling.model import TransformerLanguageModel
from allennlp_finetune.modeling.objectives import NO_TARGET, Rows

# How many tokens one pass over masked copies of a row may hold.
_TOKENS_PER_PASS = 1024


def _causal_logits(model: TransformerLanguageModel, rows: Rows) -> tuple[Tensor, Tensor]:
    inputs, labels = model.prepare(rows)
    is_scored = labels != NO_TARGET
    return model.transformer(**inputs).logits[is_scored], labels[is_scored]


def _masked_logits(model: TransformerLanguageModel, rows: Rows) -> tuple[Tensor, Tensor]:
    """Pseudo-likelihood: each token is hidden in turn."""
    ids = rows.input_ids[0]
    positions = rows.target_mask[0].nonzero()[:, 0]
    logits = []
    for hidden in positions.split(max(1, _TOKENS_PER_PASS // len(ids))):
        copies = ids.repeat(len(hidden), 1)
        own = torch.arange(len(hidden), device=ids.device)
        copies[own, hidden] = model.tokenizer.mask_token_id
        logits.append(model.transformer(input_ids=copies).logits[own, hidden])
    return torch.cat(logits), ids[positions]


def score(model: TransformerLanguageModel, instances: Iterable[Instance]) -> JsonDict:
    predict = _causal_logits if model.objective == "causal" else _masked_logits
    token_ids: list[int] = []
    log_probs: list[float] = []
    for instance in instances:
        tensors = move_to_device(Batch([instance]).as_tensor_dict(), model.transformer.device)
        logits, targets = predict(model, Rows(**tensors))
        token_ids += targets.tolist()
        log_probs += logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0].tolist()
    nll = -sum(log_probs) / len(log_probs) if log_probs else None
    return {
        "tokens": model.tokenizer.convert_ids_to_tokens(token_ids),
        "log_probs": log_probs,
        "nll": nll,
        "perplexity": None if nll is None else perplexity(nll),
    }


def fill_masks(model: TransformerLanguageModel, text: str, candidates: int) -> JsonDict:
    tokenizer = model.tokenizer
    ids = torch.tensor(tokenizer.encode(text), device=model.transformer.device)
    if len(ids) > (model.position_limit or len(ids)):
        raise ValueError(
            f"The text has {len(ids)} tokens, and the model takes {model.position_limit}. "
            "Shorten it."
        )
    logits = model.transformer(input_ids=ids[None]).logits[0, ids == tokenizer.mask_token_id]
    top = logits.float().softmax(-1)[:, : len(tokenizer)].topk(min(candidates, len(tokenizer)))
    masks = [
        [
            {"token": tokenizer.decode([token]).strip(), "token_id": token, "probability": chance}
            for token, chance in zip(tokens, chances)
        ]
        for tokens, chances in zip(top.indices.tolist(), top.values.tolist())
    ]
    first, *rest = text.split(tokenizer.mask_token)
    filled = first + "".join(
        best[0]["token"].removeprefix("##") + after for best, after in zip(masks, rest)
    )
    return {"text": filled, "masks": masks}
