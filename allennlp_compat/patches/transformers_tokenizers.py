"""Changes in the tokenizers of transformers since 4.20."""

import importlib
from types import ModuleType
from typing import Any, Optional, Sequence

from allennlp_compat.patch import around, patch


def _base_class() -> Any:
    return importlib.import_module("transformers.tokenization_utils_base").PreTrainedTokenizerBase


@patch(
    "allennlp.common.cached_transformers",
    reason="tokenizers refuse `add_special_tokens` in their constructor, where it did nothing, and "
    "decode no longer tidies the spaces before punctuation",
    needed=lambda: hasattr(_base_class(), "apply_chat_template"),
)
def old_tokenizer_defaults(module: ModuleType) -> None:
    @around(module, "get_tokenizer")
    def get_tokenizer(original: Any, model_name: str, **kwargs: Any) -> Any:
        kwargs.pop("add_special_tokens", None)
        tokenizer = original(model_name, **kwargs)
        if "clean_up_tokenization_spaces" not in kwargs:
            for name in list(vars(tokenizer)):
                if name.startswith("clean_up_tokenization_spaces"):  # BPE has a second switch
                    setattr(tokenizer, name, True)
        return tokenizer


def _encode_plus(self: Any, text: Any, text_pair: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(text, str) and not kwargs.get("is_split_into_words"):
        # Calling the tokenizer would take a list for a batch, and return another shape.
        raise TypeError("encode_plus takes a string, or words with is_split_into_words=True.")
    names = ("add_special_tokens", "padding", "truncation", "max_length", "stride")
    return self(text, text_pair, **dict(zip(names, args)), **kwargs)


def _batch_encode_plus(self: Any, batch_text_or_text_pairs: Sequence[Any], **kwargs: Any) -> Any:
    batch = list(batch_text_or_text_pairs)
    first = batch[0] if batch else ""
    if kwargs.get("is_split_into_words"):
        has_pairs = len(first) == 2 and not isinstance(first[0], str)
    else:
        has_pairs = not isinstance(first, str)
    if has_pairs:
        return self([pair[0] for pair in batch], [pair[1] for pair in batch], **kwargs)
    return self(batch, **kwargs)


def _fill_template(
    tokenizer: Any, first: Sequence[int], second: Optional[Sequence[int]]
) -> list[tuple[int, int]]:
    """(id, type id) of one or two sequences inside the tokenizer's special tokens."""
    sample = tokenizer("a", None if second is None else "b", return_token_type_ids=True)
    pending = {0: first, 1: second or []}
    filled: list[tuple[int, int]] = []
    for token, kind, sequence in zip(
        sample["input_ids"], sample["token_type_ids"], sample.sequence_ids()
    ):
        ids = [token] if sequence is None else pending.pop(sequence, [])
        filled += [(one, kind) for one in ids]
    return filled


def _build_inputs_with_special_tokens(
    self: Any, token_ids_0: Sequence[int], token_ids_1: Optional[Sequence[int]] = None
) -> list[int]:
    return [token for token, _ in _fill_template(self, token_ids_0, token_ids_1)]


def _create_token_type_ids_from_sequences(
    self: Any, token_ids_0: Sequence[int], token_ids_1: Optional[Sequence[int]] = None
) -> list[int]:
    return [kind for _, kind in _fill_template(self, token_ids_0, token_ids_1)]


class _Vocabulary:
    """The `encoder` of GPT-2's and RoBERTa's slow tokenizers. An instance may set its own."""

    def __get__(self, tokenizer: Any, owner: type) -> Any:
        return self if tokenizer is None else tokenizer.get_vocab()


@patch(
    "allennlp.common.cached_transformers",
    reason="transformers 5 removed encode_plus and four more members of tokenizers",
    needed=lambda: not hasattr(_base_class(), "encode_plus"),
)
def removed_tokenizer_methods(module: ModuleType) -> None:
    _base_class().encode_plus = _encode_plus
    _base_class().batch_encode_plus = _batch_encode_plus
    fast = importlib.import_module("transformers").PreTrainedTokenizerFast
    for method in (_build_inputs_with_special_tokens, _create_token_type_ids_from_sequences):
        if not hasattr(fast, method.__name__[1:]):
            setattr(fast, method.__name__[1:], method)
    fast.encoder = _Vocabulary()
