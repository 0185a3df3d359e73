"""The kinds of record: how each becomes tokens, rows and a prompt."""

from allennlp_finetune.data.kinds.base import RecordKind, RowOptions
from allennlp_finetune.data.kinds.chat import ChatKind
from allennlp_finetune.data.kinds.completion import CompletionKind
from allennlp_finetune.data.kinds.framing import Framing
from allennlp_finetune.data.kinds.text import TextKind

__all__ = ["ChatKind", "CompletionKind", "Framing", "RecordKind", "RowOptions", "TextKind"]
