"""Members that tokenizers had in transformers 4.20. Adding them changes nothing that exists."""

import functools
import importlib
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, Iterator, Optional, Sequence

from allennlp_compat.patch import add_missing, patch

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

#: Those that may follow the two texts without their names.
ENCODING_ARGUMENTS = ("add_special_tokens", "padding", "truncation", "max_length", "stride")


def base_class() -> Any:
    return importlib.import_module("transformers.tokenization_utils_base").PreTrainedTokenizerBase


def _encode_plus(self: Any, text: Any, text_pair: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(text, str) and not kwargs.get("is_split_into_words"):
        # Calling the tokenizer would take a list for a batch, and return another shape.
        raise TypeError("encode_plus takes a string, or words with is_split_into_words=True.")
    return self(text, text_pair, **dict(zip(ENCODING_ARGUMENTS, args)), **kwargs)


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


@contextmanager
def _as_target_tokenizer(self: "Tokenizer") -> Iterator[None]:
    """Only tokenizers for translation have modes."""
    getattr(self, "_switch_to_target_mode", lambda: None)()
    try:
        yield
    finally:
        getattr(self, "_switch_to_input_mode", lambda: None)()


class _Derived:
    """A property that an instance may replace with a value of its own."""

    def __init__(self, derive: Callable[["Tokenizer"], object]) -> None:
        self._derive = derive

    def __get__(self, tokenizer: Optional["Tokenizer"], owner: type) -> object:
        return self if tokenizer is None else self._derive(tokenizer)


def _special_token(name: str, tokenizer: "Tokenizer") -> Optional[str]:
    token = vars(tokenizer).get("_special_tokens_map", {}).get(name)
    return None if token is None else str(token)


def _members_of_bert() -> dict[str, object]:
    def legacy() -> ModuleType:
        return importlib.import_module("transformers.models.bert.tokenization_bert_legacy")

    def pieces(self: "Tokenizer") -> dict[str, int]:
        return self.backend_tokenizer.get_vocab(with_added_tokens=False)

    def basic_tokenizer(self: "Tokenizer") -> object:
        rules = self.backend_tokenizer.normalizer
        return legacy().BasicTokenizer(
            rules.lowercase, None, rules.handle_chinese_chars, rules.strip_accents
        )

    members: dict[str, Callable[["Tokenizer"], object]] = {
        "basic_tokenizer": basic_tokenizer,
        "wordpiece_tokenizer": lambda self: legacy().WordpieceTokenizer(
            pieces(self), self.unk_token
        ),
        "ids_to_tokens": lambda self: dict(sorted((at, one) for one, at in pieces(self).items())),
    }
    return {name: functools.cached_property(member) for name, member in members.items()}


@patch(
    "allennlp.common.from_params",
    reason="transformers 5 removed encode_plus, prepare_for_model and other members of tokenizers",
    needed=lambda: not hasattr(base_class(), "encode_plus"),
)
def removed_tokenizer_methods(module: ModuleType) -> None:
    import transformers

    add_missing(
        base_class(),
        {
            "encode_plus": _encode_plus,
            "batch_encode_plus": _batch_encode_plus,
            "additional_special_tokens": _Derived(lambda self: self.extra_special_tokens),
            "_additional_special_tokens": _Derived(lambda self: self.extra_special_tokens),
            "additional_special_tokens_ids": _Derived(lambda self: self.extra_special_tokens_ids),
            "all_special_tokens_extended": _Derived(lambda self: self.all_special_tokens),
            "as_target_tokenizer": _as_target_tokenizer,
            **{
                f"_{name}": _Derived(functools.partial(_special_token, name))
                for name in base_class().SPECIAL_TOKENS_ATTRIBUTES
            },
        },
    )
    add_missing(
        transformers.PreTrainedTokenizerFast,
        {
            "build_inputs_with_special_tokens": _build_inputs_with_special_tokens,
            "create_token_type_ids_from_sequences": _create_token_type_ids_from_sequences,
            "prepare_for_model": transformers.PreTrainedTokenizer.prepare_for_model,
            "truncate_sequences": transformers.PreTrainedTokenizer.truncate_sequences,
            "_convert_token_to_id": _Derived(lambda self: self.convert_tokens_to_ids),
            "encoder": _Derived(lambda self: self.get_vocab()),
        },
    )
    add_missing(transformers.BertTokenizer, _members_of_bert())
