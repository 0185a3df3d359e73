"""Opens an export again, and compares its outputs with those of the model that it came from."""

from pathlib import Path

import torch
import transformers

from allennlp_finetune.exporting.exportable import Exportable
from allennlp_finetune.modeling.loading import load_options


def compare_reloaded(exportable: Exportable, saved: torch.nn.Module, folder: Path) -> float:
    live = exportable.transformer
    dtype = load_options(live.get_input_embeddings().weight.dtype)
    if saved is exportable.adapted:
        import peft

        base = type(live).from_pretrained(live.config.name_or_path, **dtype)
        if len(base.get_input_embeddings().weight) != live.config.vocab_size:
            base.resize_token_embeddings(live.config.vocab_size)
        reloaded = peft.PeftModel.from_pretrained(base, str(folder))
    else:
        reloaded = exportable.trained_part_of(type(saved).from_pretrained(str(folder), **dtype))

    sample = "The quick brown fox jumps."
    ids = exportable.tokenizer.encode(sample)
    if transformers.AutoTokenizer.from_pretrained(str(folder)).encode(sample) != ids:
        raise RuntimeError("The exported tokenizer gives other ids; nothing was exported.")
    inputs = {"input_ids": torch.tensor([ids[:8]], device=live.device)}
    if getattr(live.config, "is_encoder_decoder", False) and exportable.parent_name is None:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        expected = live.eval()(**inputs)[0]
        actual = reloaded.to(live.device).eval()(**inputs)[0]
    difference = float((actual - expected).abs().max())
    tolerance = max(1e-4, 16 * torch.finfo(expected.dtype).eps)
    if not difference <= tolerance * max(1.0, float(expected.abs().max())):
        raise RuntimeError(
            f"The reloaded model's outputs differ from the archive's by {difference:.3g}; "
            "nothing was exported."
        )
    return difference
