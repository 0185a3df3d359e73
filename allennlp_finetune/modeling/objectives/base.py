"""What differs between the ways of training a language model."""

from typing import Callable, ClassVar, Mapping, Protocol

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from allennlp_finetune.modeling.objectives.batch import TokenBatch


class Objective(Protocol):
    #: The value of the key `objective`.
    name: ClassVar[str]
    #: transformers' class that builds such a model, and the config classes that it knows.
    auto_class: ClassVar[type]
    known_configs: ClassVar[Mapping[type, type]]
    #: Defaults for peft's `LoraConfig`.
    lora_defaults: ClassVar[Mapping[str, str]]
    #: Whether the model continues a text, which prompts, chats and packed records all need.
    is_autoregressive: ClassVar[bool]
    #: Whether each row has the tokenizer's opening and closing tokens, and not each document.
    frames_rows: ClassVar[bool]
    #: Whether the prompt goes to an encoder, and only the answer through the decoder.
    has_encoder: ClassVar[bool] = False

    def __init__(self, tokenizer: PreTrainedTokenizerBase, mask_probability: float) -> None: ...

    def set_up(self, transformer: PreTrainedModel) -> None:
        """Check or complete the transformer's settings, once it is built."""
        return None

    def inputs(self, transformer: PreTrainedModel, rows: TokenBatch) -> dict[str, Tensor]:
        """The transformer's arguments, before any masking."""
        if rows.position_ids is not None:
            # With an attention mask, transformers would not look for the records' borders.
            return {"input_ids": rows.input_ids, "position_ids": rows.position_ids}
        return {"input_ids": rows.input_ids, "attention_mask": rows.attention_mask.long()}

    @staticmethod
    def probe_inputs(ids: Tensor) -> dict[str, Tensor]:
        """Arguments that give logits for each of these tokens."""
        return {"input_ids": ids}

    def ids_and_labels(self, rows: TokenBatch, seed: Callable[[], int]) -> tuple[Tensor, Tensor]:
        """What the model sees, and what it must predict at each position."""

    def labels_for_transformers(self, labels: Tensor) -> Tensor:
        """Those labels as the model's own loss expects them."""

    def target_mask(self, rows: TokenBatch, labels: Tensor) -> Tensor:
        """The tokens of `rows` that those labels teach."""

    def score(
        self, transformer: PreTrainedModel, row: TokenBatch, inputs: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The logits for every target of one row, and those targets."""

    def has_blanks(self, text: str) -> bool:
        """Whether the text asks the model to fill something in."""
