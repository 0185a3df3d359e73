"""Scores text token by token, and fills in masks."""

from typing import Iterable

import torch
from allennlp.common.util import JsonDict
from allennlp.data import Batch, Instance
from allennlp.nn.util import move_to_device

from allennlp_finetune.modeling.metrics import perplexity
from allennlp_finetune.modeling.model import TransformerLanguageModel
from allennlp_finetune.modeling.objectives import TokenBatch


def score(model: TransformerLanguageModel, instances: Iterable[Instance]) -> JsonDict:
    token_ids: list[int] = []
    log_probs: list[float] = []
    for instance in instances:
        tensors = move_to_device(Batch([instance]).as_tensor_dict(), model.transformer.device)
        row, inputs = model.inputs_for(TokenBatch(**tensors))
        logits, targets = model.training_objective.score(model.transformer, row, inputs)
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
