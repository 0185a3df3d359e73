"""Continues prompts with transformers' own `generate`."""

from dataclasses import dataclass
from typing import Optional

import torch
from allennlp.common.util import JsonDict
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from allennlp_finetune.inference.padding import cache_options, ignores_padding, padded
from allennlp_finetune.modeling.model import TransformerLanguageModel
from allennlp_finetune.registration import require


@dataclass(frozen=True)
class GenerationOptions:
    max_new_tokens: int
    #: 0 is greedy.
    temperature: float
    top_k: Optional[int]
    top_p: float
    repetition_penalty: float
    seed: Optional[int]
    #: None is the checkpoint's own, which is usually 1.
    num_beams: Optional[int] = None

    def __post_init__(self) -> None:
        for key in ("max_new_tokens", "top_k", "num_beams"):
            value = getattr(self, key)
            is_valid = (type(value) is int and value >= 1) or (
                value is None and key != "max_new_tokens"
            )
            require(is_valid, key, value, "a whole number from 1")
        for key in ("temperature", "top_p", "repetition_penalty"):
            value = getattr(self, key)
            require(type(value) in (int, float) and value >= 0, key, value, "a number from 0")
        require(0 < self.top_p <= 1, "top_p", self.top_p, "above 0 and at most 1")
        require(self.seed is None or type(self.seed) is int, "seed", self.seed, "a whole number")
        if self.top_p < 1:
            require(self.temperature > 0, "temperature", self.temperature, "above 0 with top_p")

    def for_transformers(self) -> dict[str, float]:
        options = {"do_sample": False, "repetition_penalty": float(self.repetition_penalty)}
        options.update(num_return_sequences=1, return_dict_in_generate=False)
        if self.num_beams is not None:
            options.update(num_beams=self.num_beams)
        if self.temperature > 0:
            options.update(do_sample=True, temperature=float(self.temperature))
            options.update(top_k=self.top_k or 0, top_p=float(self.top_p))
        return options


def _settings(model: TransformerLanguageModel) -> PretrainedConfig:
    return getattr(model.transformer, "generation_config", None) or model.transformer.config


def _stop_ids(model: TransformerLanguageModel, end_ids: list[int]) -> list[int]:
    configured = _settings(model).eos_token_id
    ids = configured if isinstance(configured, list) else [configured]
    return [i for i in dict.fromkeys([*end_ids, *ids]) if i is not None]


def generate(
    model: TransformerLanguageModel,
    prompts: list[list[int]],
    options: GenerationOptions,
    end_ids: list[int],
) -> list[JsonDict]:
    if not model.training_objective.is_autoregressive:
        raise ValueError(
            "A masked model cannot continue a prompt. Give it "
            f'{{"text": "... {model.tokenizer.mask_token} ..."}} to fill in.'
        )
    # What stands before the new tokens in the decoder: the prompts, or only its start.
    has_encoder = model.training_objective.has_encoder
    width = 1 if has_encoder else max(map(len, prompts))
    room = (model.target_limit or width + options.max_new_tokens) - width
    stop_ids = _stop_ids(model, end_ids)
    pad_id = stop_ids[0] if stop_ids else 0
    is_independent = options.seed is None and options.repetition_penalty == 1
    if len(prompts) > 1 and not (
        is_independent
        and room >= options.max_new_tokens
        and ignores_padding(model.transformer, model.sample, pad_id)
    ):
        # In these cases a prompt's result would depend on its neighbours or its padding.
        return [generate(model, [prompt], options, end_ids)[0] for prompt in prompts]
    if room < 1:
        raise ValueError(
            f"The prompt has {width} tokens, and the model takes {model.target_limit} with "
            "the reply. Shorten the prompt."
        )
    device, cache = model.transformer.device, cache_options(model.transformer, model.sample, pad_id)
    most = min(room, options.max_new_tokens)
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices, enabled=options.seed is not None):
        if options.seed is not None:
            torch.manual_seed(options.seed)
        sequences = model.transformer.generate(
            **padded(model.transformer, prompts, pad_id),
            max_new_tokens=most,
            pad_token_id=pad_id,
            eos_token_id=stop_ids[0] if len(stop_ids) == 1 else stop_ids or None,
            **options.for_transformers(),
            **cache,
        )
    # BART is made to write its end token when the room runs out.
    forces_end = getattr(_settings(model), "forced_eos_token_id", None) is not None
    results = []
    for prompt, new in zip(prompts, sequences[:, width:].tolist()):
        end = next((index for index, token in enumerate(new) if token in stop_ids), None)
        is_cut = end is None or (forces_end and end + 1 == most)
        before = [] if has_encoder else prompt
        results.append(
            {
                "completion": _continuation(model.tokenizer, before, new[:end]),
                "token_ids": new if end is None else new[: end + 1],
                "finish_reason": "length" if is_cut else "stop",
            }
        )
    return results


def _continuation(tokenizer: PreTrainedTokenizerBase, prompt: list[int], new: list[int]) -> str:
    """Decoded after the prompt, because some tokenizers drop the space that starts a text."""

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    before, whole = decode(prompt), decode(prompt + new)
    return whole[len(before) :] if whole.startswith(before) else decode(new)
