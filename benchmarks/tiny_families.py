"""Builds a tiny checkpoint of any family in transformers, by shrinking its default config."""

import re
from pathlib import Path
from typing import Iterator, Optional

import torch
import transformers
from allennlp.common.util import JsonDict
from transformers import PretrainedConfig, PreTrainedTokenizerFast

from tests import tiny

AUTO_CLASSES = {
    "causal": transformers.AutoModelForCausalLM,
    "masked": transformers.AutoModelForMaskedLM,
}
_MOST_WEIGHTS = 30e6
_WIDTH, _HEADS = 32, 2
_SIZES = {
    r"(hidden|embedding|embed|emb|model|input_embedding|output_embedding)_(size|dim)|d_model"
    r"|n_embd|dim|d_embed|word_embed_proj_dim|true_hidden_size|intra_bottleneck_size|lru_width"
    r"|attention_hidden_size|projection_dim|hidden_size_\w+": _WIDTH,
    r"\w*(intermediate|ffn|ffn_hidden|feed_forward|mlp)_(size|dim)\w*|d_inner|n_inner|d_ff|dff": 64,
    r"(num|n)_(attention_|key_value_|kv_|global_key_value_)?heads?|\w+coder_attention_heads"
    r"|linear_num_\w+_heads|index_n_heads|o_groups": _HEADS,
    r"\w*head_(dim|size)|d_head|d_kv|kv_channels|\w+_lora_rank|rotary_dim": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|\w*(d_state|state_size|chunk_size)|index_topk": 8,
    r"\w*(num|n)_(local_|routed_|zero_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok\w*|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"(\w+_)?vocab_size(_per_layer_input)?": 384,
    r"max_position_embeddings|n_positions|max_seq_len": 128,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_DEPTH = re.compile(r"num_(hidden_)?layers|n_layers?|\w+coder_layers|depth|num_layers_per_stack")


def _shrunk(config: PretrainedConfig, depth: int, drops_lists: bool) -> JsonDict:
    fields = config.to_dict()
    old_depth = getattr(config, "num_hidden_layers", None)
    for key, value in list(fields.items()):
        if isinstance(vars(config).get(key), PretrainedConfig):
            fields[key] = _shrunk(getattr(config, key), depth, drops_lists)
        elif type(value) is int and _DEPTH.fullmatch(key):
            fields[key] = min(value, depth)
        elif re.fullmatch(r"(pad|bos|eos|sep|cls|mask|decoder_start)_token_id|\w+_index", key):
            fields[key] = value and 0 if "token" in key and "_index" not in key else value
        elif type(value) is int:
            sizes = [size for names, size in _SIZES.items() if re.fullmatch(names, key)]
            fields[key] = min([value, *sizes])
        elif isinstance(value, (list, tuple)) and len(value) == old_depth and old_depth > depth:
            kinds = list({str(kind): kind for kind in value}.values())
            fields[key] = (kinds * depth)[:depth]
            if drops_lists:
                del fields[key]
        elif isinstance(value, float) and "drop" in key:
            fields[key] = 0.0
        elif value is None and re.fullmatch(r"num_experts_per_tok|n_\w+_experts", key):
            fields[key] = 2
    if fields.get("num_layers_per_stack"):  # HRM derives its depth
        fields.update(num_hidden_layers=depth, num_layers_per_stack=None)
    if fields.get("vocab_size", 0) is None:
        fields.update(vocab_size=len(tiny.masked_tokenizer()), pad_token_id=0, mask_token_id=4)
    if "axial_pos_embds" in fields:
        fields.update(axial_pos_embds=False, attn_layers=["local"] * depth)
    if fields.get("num_key_value_heads", 0) is None:
        fields["num_key_value_heads"] = _HEADS
    for key in ("qk_head_dim", "transformers_version", "per_layer_config"):
        fields.pop(key, None)
    return fields


def _candidates(family: str, objective: str) -> Iterator[PretrainedConfig]:
    config_class = transformers.CONFIG_MAPPING[family]
    mamba = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_num_heads": 4, "mamba_d_ssm": 64}
    extras: list[JsonDict] = [
        {},
        mamba,
        {"num_heads": 4},
        {"head_dim": 8},
        {"rope_parameters": None},
    ]
    for extra in extras:
        for depth, drops_lists in ((2, False), (4, True), (8, True)):
            try:
                fields = _shrunk(config_class(), depth, drops_lists)
                fields.update({key: value for key, value in extra.items() if key in fields})
                if objective == "causal" and "is_decoder" in fields:
                    fields["is_decoder"] = True
                if fields.get("languages"):
                    fields["default_language"] = fields["languages"][0]
                yield config_class.from_dict(fields)
            except Exception:
                continue


def save_tiny(
    family: str, objective: str, tokenizer: PreTrainedTokenizerFast, folder: Path
) -> Optional[str]:
    """None if transformers itself can build, run, save and load it. Else the last error."""
    auto_class, problem = AUTO_CLASSES[objective], "its default config cannot be shrunk"
    for config in _candidates(family, objective):
        try:
            with torch.device("meta"):
                if auto_class.from_config(config).num_parameters() > _MOST_WEIGHTS:
                    raise ValueError("it is still too large")
            torch.manual_seed(0)
            model = auto_class.from_config(config).eval()
            for weight in model.parameters():  # fresh biases and gates are 0, and hide mistakes
                weight.data += 0.02 * torch.randn_like(weight)
            model.save_pretrained(folder)
            if type(model.config) is not type(config):  # it is the text half of a larger model
                config.save_pretrained(folder)
            ids = torch.arange(3, 15)[None]
            options = {"use_cache": False} if hasattr(model.config, "use_cache") else {}
            reloaded = auto_class.from_pretrained(folder)
            if not reloaded(input_ids=ids, **options).logits.isfinite().all():
                raise ValueError("its logits are not finite")
        except Exception as error:
            problem = " ".join(f"{type(error).__name__}: {error}".split())[:100]
            continue
        tokenizer.save_pretrained(folder)
        return None
    return problem
