"""Holds the reader against inference, on each chat template that TRL's package ships.

The oracle uses transformers alone. The tokenizers are stand-ins: bytes, and the template's markers.
"""

import argparse
import importlib.util
import itertools
import json
import logging
import re
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Iterator, NamedTuple, Optional

import tokenizers
import transformers
from allennlp.common.util import JsonDict
from transformers import PreTrainedTokenizerFast

from allennlp_finetune import TransformerLanguageModelReader
from allennlp_finetune.data.errors import DataError

MARKER = re.compile(
    r"<\|[\w:\"]+\|?>|<\w+\|>|<｜[^<>｜]+｜>|<(?:start|end)_of_\w+>|</?(?:assistant|s)>|\[/?[A-Z_]{4,}\]"
)
# Every text in the dialogues has such a word, by which the oracle sees that it is rendered.
WORD = re.compile(r"Zq\w+")


def say(role: str, word: str, **fields: object) -> JsonDict:
    return {"role": role, "content": f"Zq{word} it is." if word else "", **fields}


def call(*names: str, **fields: object) -> JsonDict:
    calls = [
        {
            "id": name.ljust(9, "0"),
            "type": "function",
            "function": {"name": f"Zq{name}", "arguments": {"room": f"Zq{name}room", "litres": 2}},
        }
        for name in names
    ]
    return say("assistant", "", tool_calls=calls, **fields)


def result(name: str) -> JsonDict:
    return say("tool", f"{name}done", name=f"Zq{name}", tool_call_id=name.ljust(9, "0"))


def exchanges(count: int, reasons: bool = False) -> list[JsonDict]:
    return [
        message
        for n in range(count)
        for message in (
            say("user", f"ask{n}x"),
            say(
                "assistant", f"say{n}x", **({"reasoning_content": f"Zqwhy{n}x"} if reasons else {})
            ),
        )
    ]


def dialogues() -> dict[str, JsonDict]:
    system, ask, answer = say("system", "rules"), say("user", "ask"), say("assistant", "answer")
    properties = {"room": {"type": "string", "description": "Where."}}
    parameters = {"type": "object", "properties": properties, "required": ["room"]}
    function = {"name": "Zqlisted", "description": "Boils.", "parameters": parameters}
    thoughtful = [call("boil", reasoning_content="Zqplan"), result("boil")]
    chats = {
        "plain": exchanges(1),
        "three turns": exchanges(3),
        "twenty turns": exchanges(20),
        "system": [system, *exchanges(1)],
        "system, two turns": [system, *exchanges(2)],
        "reasoning": exchanges(1, reasons=True),
        "reasoning, two turns": exchanges(2, reasons=True),
        "call": [ask, call("boil")],
        "call, result": [ask, call("boil"), result("boil"), answer],
        "two calls": [ask, call("boil", "pour"), result("boil"), result("pour"), answer],
        "call with reasoning": [ask, *thoughtful, {**answer, "reasoning_content": "Zqsum"}],
    }
    tools = [{"type": "function", "function": function}]
    return {
        **{name: {"messages": messages} for name, messages in chats.items()},
        "tools": {"messages": [system, *chats["call, result"], *exchanges(1)], "tools": tools},
    }


def stand_in(template: str) -> PreTrainedTokenizerFast:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    # Line breaks merge, as they do in real vocabularies, across a prompt's end too.
    vocabulary = {token: index for index, token in enumerate([*alphabet, "ĊĊ"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|eos|>"
    )
    tokenizer.add_tokens(sorted(set(MARKER.findall(template))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template
    return tokenizer


def forms(messages: list[JsonDict]) -> Iterator[list[JsonDict]]:
    """Content as a string or as parts, and arguments as an object or as JSON."""
    for in_parts, as_json in itertools.product((False, True), repeat=2):
        copies = json.loads(json.dumps(messages))
        for message in copies:
            if in_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for one in message.get("tool_calls", []) * as_json:
                one["function"]["arguments"] = json.dumps(one["function"]["arguments"])
        yield copies


class Reply(NamedTuple):
    prompt: str
    finished: str
    words: set[str]


def words_in(value: object) -> set[str]:
    return set(WORD.findall(str(value)))


def expected_replies(tokenizer: PreTrainedTokenizerFast, record: JsonDict) -> Iterator[list[Reply]]:
    """What inference gives, for each form in which the template can express the dialogue."""

    def render(messages: list[JsonDict], invites: bool) -> str:
        return tokenizer.apply_chat_template(
            messages,
            tools=record.get("tools"),
            tokenize=False,
            add_generation_prompt=invites,
            **record.get("chat_template_kwargs", {}),
        )

    for messages in forms(record["messages"]):
        with suppress(Exception):
            replies, unseen = [], words_in(record.get("tools"))
            for index, message in enumerate(messages):
                if message["role"] != "assistant":
                    unseen |= words_in(message["content"])
                    continue
                prompt, finished = (
                    render(messages[:index], True),
                    render(messages[: index + 1], False),
                )
                replies.append(Reply(prompt, finished, words_in(message)))
                if unseen - words_in(prompt) or words_in(message) - words_in(finished):
                    break
                unseen = set()
            else:
                yield replies


def learned(reader: TransformerLanguageModelReader, path: Path) -> list[tuple[list[int], str]]:
    """The context's ids and the text of each run of targets."""
    runs = []
    for instance in reader.read(path):
        ids, start = instance["input_ids"].tensor.tolist(), 0
        for is_target, run in itertools.groupby(instance["target_mask"].tensor.tolist()):
            stop = start + len(list(run))
            runs += [(ids[:start], reader.tokenizer.decode(ids[start:stop]))] * is_target
            start = stop
    return runs


def agrees(tokenizer: PreTrainedTokenizerFast, found: tuple[list[int], str], reply: Reply) -> bool:
    context, targets = found
    if context != tokenizer.encode(reply.prompt) or words_in(targets) != reply.words:
        return False
    ends = [token for token in tokenizer.get_added_vocab() if targets.endswith(token)]
    if not ends:
        return False
    # GLM's end is the token that opens the next turn, which a finished chat lacks.
    own = targets if targets in reply.finished else targets.removesuffix(ends[0])
    if reply.finished.startswith(reply.prompt):
        return reply.finished.startswith(reply.prompt + own)
    return own in reply.finished


class Warnings(logging.Handler):
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1


def judge(reader: TransformerLanguageModelReader, record: JsonDict, path: Path) -> tuple[str, str]:
    """The verdict, and the reader's error if there was one."""
    path.write_text(json.dumps(record), encoding="utf-8")
    expected = list(expected_replies(reader.tokenizer, record))
    warnings = Warnings(logging.WARNING)
    logging.getLogger("allennlp_finetune").handlers = [warnings]
    try:
        found = learned(reader, path)
    except DataError as error:
        if not expected:
            return "refused: the template cannot express it", str(error)
        thinking = {**record, "chat_template_kwargs": {"enable_thinking": True}}
        if "enable_thinking: true" in str(error) and record != thinking:
            if judge(reader, thinking, path)[0].startswith("right"):
                return "refused until enable_thinking is set, as its error says", str(error)
        return "WRONGLY REFUSED", str(error)
    for replies in expected:
        if len(found) == len(replies):
            if all(agrees(reader.tokenizer, *pair) for pair in zip(found, replies)):
                return "right, with a warning" if warnings.count else "right", ""
    return "WRONG", str([targets for _, targets in found[:3]])


def templates() -> list[Path]:
    spec: Optional[importlib.machinery.ModuleSpec] = importlib.util.find_spec("trl")
    if spec is None or spec.origin is None:
        sys.exit('This needs TRL. Install it with: pip install ".[bench]"')
    return sorted(Path(spec.origin).with_name("chat_templates").glob("*.jinja"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for templates' names")
    parser.add_argument("--verbose", action="store_true", help="print each verdict but 'right'")
    args = parser.parse_args()
    logging.getLogger("allennlp_finetune").propagate = False
    chosen = [path for path in templates() if re.search(args.only, path.stem)]
    verdicts: Counter[str] = Counter()
    for template in chosen:
        with tempfile.TemporaryDirectory() as folder:
            stand_in(template.read_text(encoding="utf-8")).save_pretrained(folder)
            transformers.LlamaConfig(max_position_embeddings=2**16).save_pretrained(folder)
            reader = TransformerLanguageModelReader(folder, max_length=2**16, cache_directory=False)
            for name, record in dialogues().items():
                verdict, detail = judge(reader, record, Path(folder, "chat.jsonl"))
                verdicts[verdict] += 1
                if verdict.isupper() or (args.verbose and verdict != "right"):
                    print(
                        f"{template.stem}, {name}: {verdict}. {detail.partition(': ')[2] or detail}"
                    )
    print(f"{len(chosen)} templates, {len(dialogues())} dialogues each")
    for verdict, count in verdicts.most_common():
        print(f"{count:6,}  {verdict}")
    sys.exit(any(verdict.isupper() for verdict in verdicts))


if __name__ == "__main__":
    main()
