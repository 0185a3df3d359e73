"""What the reader and the model both need from a checkpoint: its config and its tokenizer."""

import unicodedata
from dataclasses import dataclass
from typing import Any, Mapping, Optional, Union

import transformers
from allennlp.common.checks import ConfigurationError
from tokenizers import AddedToken

from allennlp_finetune.registration import require, require_choice, suggestion

OBJECTIVES = ("causal", "masked")
# Scripts in which no space parts a word from the next, or from its particles.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# These count positions from just after the padding id.
_OFFSET_POSITIONS = {
    "camembert",
    "data2vec-text",
    "ibert",
    "longformer",
    "luke",
    "mpnet",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
}


def unloadable(key: str, name: str, what: str, error: Exception) -> ConfigurationError:
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return ConfigurationError(
        f"'{key}' is {name!r}, but no {what} could be loaded from there. Give a name on the "
        f"Hugging Face hub, or a folder written by save_pretrained. ({cause})"
    )


def load_config(model_name: str, overrides: Optional[Mapping[str, Any]] = None) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(model_name)
    except (OSError, ValueError, KeyError) as error:
        raise unloadable("model_name", model_name, "model config", error) from error
    if not overrides:
        return config
    require(isinstance(overrides, Mapping), "config_overrides", overrides, "a dict of fields")
    for key in overrides:
        if not hasattr(config, key):
            raise ConfigurationError(
                f"'config_overrides' sets '{key}', which {type(config).__name__} does not have."
                f"{suggestion(key, config.to_dict())} See the model's config.json for its fields."
            )
    # Built again from the stored fields, so that fields derived from the new values follow them.
    stored, _ = type(config).get_config_dict(model_name)
    stored.update({config.attribute_map.get(key, key): value for key, value in overrides.items()})
    changed = type(config).from_dict(stored)
    changed.name_or_path = model_name
    return changed


def find_objective(config: Any, given: Optional[str]) -> str:
    if given is not None:
        require_choice("objective", given, OBJECTIVES)
    if getattr(config, "is_encoder_decoder", False):
        raise ConfigurationError(
            f"'model_name' is {config.name_or_path!r}, an encoder-decoder model. transformer_lm "
            "trains causal models such as GPT-2 and masked ones such as BERT; choose one of those."
        )
    if given is not None:
        return given
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForCausalLM") or getattr(config, "is_decoder", False):
        return "causal"
    return "masked" if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else "causal"


def position_limit(config: Any) -> Optional[int]:
    """The longest row that the model takes, if it has a limit."""
    limit = getattr(config, "max_position_embeddings", None)
    if not isinstance(limit, int) or limit <= 0:
        return None
    if config.model_type in _OFFSET_POSITIONS:
        return limit - (config.pad_token_id or 0) - 1
    return limit


def _as_added_token(text: str) -> Union[str, AddedToken]:
    """A word matches only as a whole word. A marker such as <end> matches anywhere."""
    edges = (text[0], text[-1])
    is_word = all(c.isalnum() and not unicodedata.name(c, "").startswith(_UNSPACED) for c in edges)
    return AddedToken(text, single_word=True, normalized=True) if is_word else text


@dataclass(frozen=True)
class TokenizerSource:
    name: str
    added_tokens: tuple[str, ...] = ()
    key: str = "model_name"

    @classmethod
    def from_keys(
        cls, model_name: str, tokenizer_name: Optional[str], added_tokens: Any
    ) -> "TokenizerSource":
        tokens = [] if added_tokens is None else added_tokens
        is_list = isinstance(tokens, (list, tuple))
        are_words = is_list and all(isinstance(token, str) and token.strip() for token in tokens)
        require(are_words, "added_tokens", tokens, 'a list of strings, such as ["mRNA"]')
        key = "tokenizer_name" if tokenizer_name else "model_name"
        return cls(tokenizer_name or model_name, tuple(tokens), key)

    def load_unchanged(self) -> Any:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
            if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
                # transformers 5 builds an empty tokenizer where the files are missing.
                raise ValueError("it has no tokenizer files")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise unloadable(self.key, self.name, "tokenizer", error) from error
        if not tokenizer.is_fast:
            raise ConfigurationError(
                f"'{self.key}' is {self.name!r}, whose tokenizer gives no character offsets. "
                "Use a model that has a tokenizer.json."
            )
        return tokenizer

    def load(self) -> Any:
        tokenizer = self.load_unchanged()
        tokenizer.add_tokens([_as_added_token(text) for text in self.added_tokens])
        return tokenizer
