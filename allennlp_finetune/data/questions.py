"""The prompts of a data set, each with all the answers that its records give."""

import json
from dataclasses import dataclass, field
from typing import Iterator

from allennlp.common.util import JsonDict

from allennlp_finetune.data.files import DataPath
from allennlp_finetune.data.kinds import RecordKind
from allennlp_finetune.data.reader import TransformerLanguageModelReader


@dataclass
class Question:
    #: The prompt, or the chat so far, for a person to read.
    text: str
    prompt_ids: list[int]
    end_ids: list[int]
    references: list[str] = field(default_factory=list)


def answered(
    reader: TransformerLanguageModelReader, data_path: DataPath
) -> Iterator[tuple[str, RecordKind, JsonDict, str]]:
    """For each record that has an answer: a key of its question, its kind, and those two."""
    for kind, fields in reader.records(data_path):
        answer = (kind.answer(fields) or "").strip()
        if answer and (question := kind.question(fields)) is not None:
            yield json.dumps(question, sort_keys=True, default=str), kind, question, answer


def _text_of(question: JsonDict) -> str:
    turns = (f"{turn['role']}: {turn['content']}" for turn in question.get("messages", ()))
    return question.get("prompt") or "\n".join(turns)


def first_questions(
    reader: TransformerLanguageModelReader, data_path: DataPath, count: int
) -> tuple[dict[str, Question], bool]:
    """By their keys, and whether there are more. A reference may lie anywhere in the data."""
    found: dict[str, Question] = {}
    has_more = False
    for key, kind, question, answer in answered(reader, data_path):
        if key not in found and len(found) < count:
            found[key] = Question(_text_of(question), kind.prompt_ids(question), kind.end_ids())
        if key in found:
            found[key].references.append(answer)
        has_more = has_more or key not in found
    return found, has_more
