"""The brief console: what a person needs on the screen, while the log file keeps everything."""

from allennlp_finetune.console.errors import errors_as_messages
from allennlp_finetune.console.saving import saving
from allennlp_finetune.console.screen import (
    LOG_ONLY,
    BriefConsole,
    bar_defaults,
    follow_new_handlers,
    pinned_below_the_log,
)
from allennlp_finetune.console.text import describe_metrics, printable

CONSOLES = ("brief", "full")

__all__ = [
    "CONSOLES",
    "LOG_ONLY",
    "BriefConsole",
    "bar_defaults",
    "describe_metrics",
    "errors_as_messages",
    "follow_new_handlers",
    "pinned_below_the_log",
    "printable",
    "saving",
]
