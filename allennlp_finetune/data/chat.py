"""Renders a dialogue with a chat template, and finds the assistant's turns in the result."""

import logging
import re
from typing import Any, Optional

import numpy as np
from allennlp.common.checks import ConfigurationError

from allennlp_finetune.data.records import RecordError
from allennlp_finetune.data.tokenizing import Span, TextEncoder, overlaps

logger = logging.getLogger(__name__)

Messages = list[dict[str, Any]]

# Unicode sets these code points aside for a program's own use.
_OPEN, _CLOSE, _ESCAPE = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKS = re.compile(f"[{_OPEN}{_CLOSE}]")


class ChatEncoder:
    def __init__(self, tokenizer: Any, encoder: TextEncoder) -> None:
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._added_tokens = {**tokenizer.get_added_vocab(), **encoder.special_ids}
        self._has_warned = False

    def _render(self, messages: Messages, tools: Any, invites_reply: bool = False) -> str:
        if not hasattr(self._tokenizer, "apply_chat_template"):
            raise ConfigurationError("Chats need transformers 4.57 or later, for its templates.")
        if not self._tokenizer.chat_template:
            raise RecordError(
                "this is a chat, but the tokenizer has no chat template. Give a Jinja template "
                "in the reader's 'chat_template', or use an instruction-tuned model."
            )
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=invites_reply
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RecordError(f"the chat template refuses this dialogue: {error}") from error

    def _escaped(self, value: Any) -> Any:
        """Break up special tokens that a message spells, so that only the template's are found."""
        if isinstance(value, str):
            if self._encoder.parses_special_tokens:
                return value
            return self._encoder.special_pattern.sub(lambda m: _ESCAPE.join(m[0]), value)
        if isinstance(value, dict):
            return {key: self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value

    def _spans_by_marks(self, messages: Messages, tools: Any, text: str) -> Optional[list[Span]]:
        """Render again with marks around each reply. Holds even if earlier turns get rewritten."""
        replies = [message for message in messages if message["role"] == "assistant"]
        if any(reply.keys() - {"role", "content", "name"} for reply in replies):
            return None  # tool calls and reasoning lie outside the content
        # Many templates trim the content, so the second try marks it inside its spaces.
        for pattern in (r"(?s)\A()(.*)()\Z", r"(?s)\A(\s*)(.*\S|)(\s*)\Z"):
            marked = [
                {**m, "content": re.sub(pattern, rf"\1{_OPEN}\2{_CLOSE}\3", m["content"])}
                if m["role"] == "assistant"
                else m
                for m in messages
            ]
            rendered = self._render(marked, tools)
            marks = list(_MARKS.finditer(rendered))
            is_paired = "".join(mark[0] for mark in marks) == (_OPEN + _CLOSE) * len(replies)
            if is_paired and _MARKS.sub("", rendered) == text:
                places = [mark.start() - index for index, mark in enumerate(marks)]
                starts, stops = places[::2], places[1::2]
                return [(a, self._end_of_turn(text, b)) for a, b in zip(starts, stops)]
        return None

    def _end_of_turn(self, text: str, stop: int) -> int:
        """Take in the added token after a reply, or else the line break that ends it."""
        after_space = len(text) - len(text[stop:].lstrip())
        ends = [len(token) for token in self._added_tokens if text.startswith(token, after_space)]
        if ends:
            return after_space + max(ends)
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The chat template follows a reply with {text[stop : stop + 20]!r} and not with a "
                "token of its own, so the model will not learn to stop. End replies with "
                "{{ eos_token }}, or put your end marker in 'added_tokens'."
            )
        return stop + 1 if text.startswith("\n", stop) else stop

    def _spans_by_prefixes(self, messages: Messages, tools: Any, text: str) -> list[Span]:
        spans = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            before = self._render(messages[:index], tools, invites_reply=True) if index else ""
            through = self._render(messages[: index + 1], tools)
            if not (through.startswith(before) and text.startswith(through)):
                raise RecordError(
                    f"the chat template rewrites message {index} once others follow it, so its "
                    "tokens cannot be found. Make each reply the end of a record of its own, or "
                    "give a simpler 'chat_template'."
                )
            spans.append((len(before), max(len(before), len(through.rstrip()))))
        return spans

    def _tokenize(self, text: str) -> tuple[list[int], list[Span]]:
        if _ESCAPE not in text:
            return self._encoder.encode_with_offsets([text], parses=True)[0]
        ids: list[int] = []
        offsets: list[Span] = []
        start = 0
        for special in [*self._encoder.special_pattern.finditer(text), None]:
            stop = special.start() if special else len(text)
            places = [index for index in range(start, stop) if text[index] != _ESCAPE] + [stop]
            plain = text[start:stop].replace(_ESCAPE, "")
            plain_ids, plain_offsets = self._encoder.encode_with_offsets([plain], parses=False)[0]
            ids += plain_ids
            offsets += [(places[a], places[b]) for a, b in plain_offsets]
            if special:
                ids.append(self._encoder.special_ids[special[0]])
                offsets.append(special.span())
                start = special.end()
        return ids, offsets

    def encode(self, messages: Messages, tools: Any) -> tuple[list[int], list[Span], list[Span]]:
        """Token ids, their offsets, and the spans of the assistant's turns."""
        messages, tools = self._escaped([messages, tools])
        text = self._render(messages, tools)
        spans = self._spans_by_marks(messages, tools, text)
        if spans is None:
            spans = self._spans_by_prefixes(messages, tools, text)
        return (*self._tokenize(text), spans)

    def prompt_ids(self, messages: Messages, tools: Any) -> list[int]:
        messages, tools = self._escaped([messages, tools])
        return self._tokenize(self._render(messages, tools, invites_reply=True))[0]

    def end_of_turn_ids(self) -> list[int]:
        """The token that the template ends a reply with, if it has one."""
        sample = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        ids, offsets, spans = self.encode(sample, None)
        last = np.array(ids)[overlaps(offsets, spans)][-1:].tolist()
        return [token for token in last if token in self._added_tokens.values()]
