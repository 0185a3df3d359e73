"""Predicting hidden tokens from those around them."""

import zlib
from typing import Callable, ClassVar, Mapping

import numpy as np
import torch
import transformers
from allennlp.common.checks import ConfigurationError
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from allennlp_finetune.modeling.objectives.base import Objective
from allennlp_finetune.modeling.objectives.batch import NO_TARGET, TokenBatch

# How many tokens one pass over masked copies of a row may hold.
_TOKENS_PER_PASS = 1024


def ordinary_ids(tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    return np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)


class Masker:
    """BERT's corruption: of the chosen tokens, 80% become the mask, 10% random, and 10% stay."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, probability: float) -> None:
        self.probability = probability
        self.mask_id = tokenizer.mask_token_id
        self.ordinary_ids = ordinary_ids(tokenizer)

    def __call__(self, rows: TokenBatch, seed: int) -> tuple[Tensor, Tensor]:
        """(inputs, labels). A row's masks depend on it and `seed` alone, not on its batch."""
        inputs = rows.input_ids.cpu().numpy().copy()
        labels = np.full_like(inputs, NO_TARGET)
        real = rows.attention_mask.cpu().numpy()
        maskable = rows.target_mask.cpu().numpy() & real
        for ids, row_labels, is_real, is_maskable in zip(inputs, labels, real, maskable):
            candidates = np.flatnonzero(is_maskable)
            if not len(candidates):
                continue
            random = np.random.default_rng([seed, zlib.crc32(ids[is_real].tobytes())])
            count = max(1, int(self.probability * len(candidates) + random.random()))
            chosen = random.permutation(candidates)[:count]
            row_labels[chosen] = ids[chosen]
            fate = random.random(len(chosen))
            ids[chosen[fate < 0.8]] = self.mask_id
            swapped = chosen[fate >= 0.9]
            ids[swapped] = random.choice(self.ordinary_ids, len(swapped))
        device = rows.input_ids.device
        return torch.from_numpy(inputs).to(device), torch.from_numpy(labels).to(device)


class MaskedObjective(Objective):
    name = "masked"
    auto_class = transformers.AutoModelForMaskedLM
    known_configs = transformers.MODEL_FOR_MASKED_LM_MAPPING
    lora_defaults: ClassVar[Mapping[str, str]] = {}
    is_autoregressive = False
    frames_rows = True

    def __init__(self, tokenizer: PreTrainedTokenizerBase, mask_probability: float) -> None:
        if tokenizer.mask_token_id is None:
            raise ConfigurationError(
                f"The objective is 'masked', but the tokenizer of {tokenizer.name_or_path!r} has "
                "no mask token. Use objective: 'causal', or a tokenizer that has one."
            )
        self._mask_token = tokenizer.mask_token
        self._masker = Masker(tokenizer, mask_probability)

    def ids_and_labels(self, rows: TokenBatch, seed: Callable[[], int]) -> tuple[Tensor, Tensor]:
        return self._masker(rows, seed())

    def labels_for_transformers(self, labels: Tensor) -> Tensor:
        return labels

    def target_mask(self, rows: TokenBatch, labels: Tensor) -> Tensor:
        return labels != NO_TARGET

    def score(
        self, transformer: PreTrainedModel, row: TokenBatch, inputs: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Pseudo-likelihood: each token is hidden in turn."""
        ids = row.input_ids[0]
        positions = row.target_mask[0].nonzero()[:, 0]
        logits = []
        for hidden in positions.split(max(1, _TOKENS_PER_PASS // len(ids))):
            copies = ids.repeat(len(hidden), 1)
            own = torch.arange(len(hidden), device=ids.device)
            copies[own, hidden] = self._masker.mask_id
            logits.append(transformer(input_ids=copies).logits[own, hidden])
        return torch.cat(logits), ids[positions]

    def has_blanks(self, text: str) -> bool:
        return self._mask_token in text
