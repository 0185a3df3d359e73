"""Finds out whether a model's cache works, and whether unlike prompts can share a batch."""

import weakref

import torch
from transformers import PreTrainedModel

from allennlp_finetune.modeling.probes import agree

# Settings that count or look at the padding, as if it were text.
_READS_PROMPT = ("encoder_no_repeat_ngram_size",)
_COUNTS_PADDING = ("min_length", "no_repeat_ngram_size", *_READS_PROMPT)
_NO_TOKEN = 2**30
_findings: "weakref.WeakKeyDictionary[PreTrainedModel, bool]" = weakref.WeakKeyDictionary()
_caches: "weakref.WeakKeyDictionary[PreTrainedModel, bool]" = weakref.WeakKeyDictionary()


def _has_encoder(transformer: PreTrainedModel) -> bool:
    return getattr(transformer.config, "is_encoder_decoder", False)


def padded(
    transformer: PreTrainedModel, prompts: list[list[int]], pad_id: int
) -> dict[str, torch.Tensor]:
    """A decoder goes on from the right edge, and an encoder counts positions from the left."""
    width, has_encoder = max(map(len, prompts)), _has_encoder(transformer)

    def filled(row: list[int], filler: int) -> list[int]:
        rest = [filler] * (width - len(row))
        return row + rest if has_encoder else rest + row

    ids = [filled(prompt, pad_id) for prompt in prompts]
    mask = [filled([1] * len(prompt), 0) for prompt in prompts]
    return {
        "input_ids": torch.tensor(ids, device=transformer.device),
        "attention_mask": torch.tensor(mask, device=transformer.device),
    }


def _first_logits(
    transformer: PreTrainedModel, prompts: list[list[int]], pad_id: int
) -> torch.Tensor:
    """Of the first prompt, over a few steps, so that the cache takes part."""
    steps: list[torch.Tensor] = []
    with transformer.register_forward_hook(lambda _, __, out: steps.append(out.logits[0, -1])):
        transformer.generate(
            **padded(transformer, prompts, pad_id),
            max_new_tokens=3,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            pad_token_id=pad_id,
            eos_token_id=_NO_TOKEN,
            min_length=0,
        )
    return torch.stack(steps)


def cache_options(transformer: PreTrainedModel, sample: list[int], pad_id: int) -> dict[str, bool]:
    """A hybrid with no attention layer fails on its own cache, and generates well without it."""
    if transformer not in _caches:
        try:
            _first_logits(transformer, [sample[:2]], pad_id)
            _caches[transformer] = True
        except Exception:  # a real fault comes again without the cache
            _caches[transformer] = False
    return {} if _caches[transformer] else {"use_cache": False}


def _depends_on_longest_row(transformer: PreTrainedModel) -> bool:
    config = transformer.config
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None)
    return "longrope" in str(rope) or "dynamic" in str(rope)


def ignores_padding(transformer: PreTrainedModel, sample: list[int], pad_id: int) -> bool:
    """Recurrent models read the padding, and some others count their positions from it."""
    settings = getattr(transformer, "generation_config", None) or transformer.config
    keys = _READS_PROMPT if _has_encoder(transformer) else _COUNTS_PADDING
    if any(getattr(settings, key, 0) for key in keys):
        return False
    if transformer not in _findings:
        longer = sample[: max(2, len(sample) - 3)]
        shorter = longer[::-2]
        try:
            alone = _first_logits(transformer, [shorter], pad_id)
            fits = agree(alone, _first_logits(transformer, [shorter, longer], pad_id))
        except Exception:  # a model that cannot take the batch may raise anything
            fits = False
        _findings[transformer] = fits and not _depends_on_longest_row(transformer)
    return _findings[transformer]
