"""The special tokens around a text, for the kinds that no chat template frames."""

from typing import Union

from allennlp.common.checks import ConfigurationError
from transformers import PreTrainedTokenizerBase

from allennlp_finetune.data.errors import RecordError
from allennlp_finetune.data.notes import Notes
from allennlp_finetune.data.slow_tokenizing import SlowTextEncoder
from allennlp_finetune.data.tokenizing import TextEncoder
from allennlp_finetune.modeling.objectives import OBJECTIVES


def special_frame(
    tokenizer: PreTrainedTokenizerBase, side: str = "text"
) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    sample = tokenizer(**{side: "a"}, return_special_tokens_mask=True)
    ids, is_special = sample["input_ids"], sample["special_tokens_mask"]
    if 0 not in is_special:
        return [], []
    return ids[: is_special.index(0)], ids[len(ids) - is_special[::-1].index(0) :]


def end_token(tokenizer: PreTrainedTokenizerBase) -> int:
    token = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if token is None:
        raise ConfigurationError(
            f"The tokenizer of {tokenizer.name_or_path!r} has no token to end a document "
            "with. Save it again with an eos_token."
        )
    return token


class Framing:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, text: TextEncoder, objective: str
    ) -> None:
        self.text, self.objective = text, OBJECTIVES[objective]
        self.opening, self.closing = special_frame(tokenizer)
        if not self.objective.frames_rows:
            self.closing = [end_token(tokenizer)]
        spell = tokenizer.convert_ids_to_tokens
        self._spelled = tuple(spell(self.opening[:1])), tuple(spell(self.closing[-1:]))

    def require_causal(self, kind: str) -> None:
        if not self.objective.is_autoregressive:
            raise RecordError(
                f"this is a {kind} record, which needs a causal model, but the objective "
                "is 'masked'. Use a causal model, or name a field of plain text in 'text_key'."
            )

    def without_outer_space(self, text: str, start: bool = True, end: bool = True) -> str:
        """Space outside a BOS or an EOS that the text spells would hide that it has one."""
        if self.text.parses_special_tokens:
            if start and text.lstrip().startswith(self._spelled[0]):
                text = text.lstrip()
            if end and text.rstrip().endswith(self._spelled[1]):
                text = text.rstrip()
        return text


def note_spelled_tokens(
    text: str, encoder: Union[TextEncoder, SlowTextEncoder], notes: Notes
) -> None:
    if not encoder.parses_special_tokens and encoder.special_pattern.search(text):
        notes.warn(
            "the text spells one of the tokenizer's special tokens, which is learned as plain "
            "characters. If the token is meant, set the reader's 'parse_special_tokens' to true."
        )
