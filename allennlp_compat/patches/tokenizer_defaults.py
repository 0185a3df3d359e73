"""What tokenizers did in transformers 4.20. Only one that AllenNLP builds is changed."""

import functools
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Iterable, Iterator, Optional, Sequence, Union

from allennlp_compat.building import is_building, todays_defaults, while_building
from allennlp_compat.patch import Original, around, patch, wrapped
from allennlp_compat.patches.transformers_tokenizers import base_class

if TYPE_CHECKING:
    from transformers import BatchEncoding
    from transformers import PreTrainedTokenizerBase as Tokenizer

_Text = Union[str, Sequence[str], Sequence[int]]
_POSITIONAL = ("add_special_tokens", "padding", "truncation", "max_length", "stride")


def _batch_decode(
    tokenizer: "Tokenizer", sequences: Iterable[object], *args: object, **keys: object
) -> list[str]:
    """One string for each item, also where the items are single ids."""
    return [tokenizer.decode(one, *args, **keys) for one in sequences]


def _ids(tokenizer: "Tokenizer", text: _Text) -> list[int]:
    tokens = tokenizer.tokenize(text) if isinstance(text, str) else text
    return [tokenizer.convert_tokens_to_ids(one) if isinstance(one, str) else one for one in tokens]


def _encode_plus(
    tokenizer: "Tokenizer",
    text: _Text,
    text_pair: Optional[_Text] = None,
    *args: object,
    **keys: object,
) -> "BatchEncoding":
    """A slow tokenizer took a list for the tokens, or the ids, of one sequence."""
    keys.update(zip(_POSITIONAL, args))
    is_text = isinstance(text, str) and (text_pair is None or isinstance(text_pair, str))
    if is_text or keys.get("is_split_into_words"):
        return tokenizer(text, text_pair, **keys)
    second = None if text_pair is None else _ids(tokenizer, text_pair)
    return tokenizer.prepare_for_model(
        _ids(tokenizer, text), second, prepend_batch_axis=True, **keys
    )


def _encode(
    tokenizer: "Tokenizer", is_slow: bool, text: _Text, *args: object, **keys: object
) -> object:
    if not is_slow and not isinstance(text, str) and not keys.get("is_split_into_words"):
        if len(text) != 2 or not all(isinstance(one, str) for one in text):
            raise TypeError(
                "To encode a list of tokens, load the tokenizer with `use_fast: false`."
            )
        return tokenizer(*text, **keys)["input_ids"]  # a fast one took two strings for a pair
    return _encode_plus(tokenizer, text, *args, **keys)["input_ids"]  # type: ignore[arg-type]


def _load_as_before(original: Original, kind: type, /, *args: object, **keys: object) -> object:
    if not is_building():
        return original(kind, *args, **keys)
    with todays_defaults():  # AutoTokenizer goes on to the tokenizer's own class
        tokenizer = original(kind, *args, **keys)
    own: dict[str, object] = tokenizer.__dict__
    if "clean_up_tokenization_spaces" not in keys:
        # BPE has a second switch.
        own.update({name: True for name in own if name.startswith("clean_up_tokenization_spaces")})
    own["batch_decode"] = functools.partial(_batch_decode, tokenizer)
    if tokenizer.is_fast and base_class().encode_plus.__module__.startswith("allennlp_compat."):
        # `BertTokenizer` was slow, and is now the same class as `BertTokenizerFast`.
        is_slow = not keys.get("use_fast", kind.__name__ == "AutoTokenizer")
        own["encode"] = functools.partial(_encode, tokenizer, is_slow)
        if is_slow:
            own["encode_plus"] = functools.partial(_encode_plus, tokenizer)
    return tokenizer


def _is_new() -> bool:
    return hasattr(base_class(), "apply_chat_template")


@patch(
    "allennlp.common.from_params",
    reason="decode no longer tidies the spaces before punctuation, batch_decode joins a list of "
    "ids, and encode takes a list of tokens for a batch",
    needed=_is_new,
)
def old_tokenizer_defaults(module: ModuleType) -> None:
    from transformers import AutoTokenizer

    @while_building
    @contextmanager
    def change() -> Iterator[None]:
        with wrapped(AutoTokenizer, "from_pretrained", _load_as_before):
            with wrapped(base_class(), "from_pretrained", _load_as_before):
                yield


@patch(
    "allennlp.common.from_params",
    "allennlp.common.cached_transformers",
    reason="tokenizers refuse `add_special_tokens` in their constructor, where it did nothing",
    needed=_is_new,
)
def idle_tokenizer_argument(module: ModuleType) -> None:
    # `get_tokenizer` then loads one tokenizer for both of the argument's values.
    target = (
        (module, "get_tokenizer")
        if hasattr(module, "get_tokenizer")
        else (base_class(), "__init__")
    )

    @around(*target)
    def without_it(original: Original, /, *args: object, **keys: object) -> object:
        keys.pop("add_special_tokens", None)
        return original(*args, **keys)
