"""The prompts of a data set, each with all the answers that its records give."""

import json
from dataclasses import dataclass, field
from typing import Iterator, Optional

from allennlp.common.util import JsonDict

from allennlp_finetune.data.files import DataPath
from allennlp_finetune.data.kinds import RecordKind
from allennlp_finetune.data.reader import TransformerLanguageModelReader
from allennlp_finetune.data.splitting import spread_places


@dataclass
class Question:
    #: The prompt, or the chat so far, for a person to read.
    text: str
    prompt_ids: list[int]
    end_ids: list[int]
    references: list[str] = field(default_factory=list)


def _answered(
    reader: TransformerLanguageModelReader, data_path: DataPath
) -> Iterator[tuple[str, RecordKind, JsonDict, str]]:
    """For each record that has an answer: a key of its question, its kind, and those two."""
    for record in reader.records(data_path):
        kind = reader.kind_of(record.fields)
        answer, question = kind.answer(record.fields), kind.question(record.fields)
        if answer is None or question is None:
            continue
        # A reply that only calls a tool has no text to compare with.
        is_call = "tool_calls" in record.fields.get("messages", [{}])[-1]
        if answer.strip() or (reader.defaults.learns_empty_answers and not is_call):
            yield json.dumps(question, sort_keys=True, default=str), kind, question, answer.strip()


def _text_of(question: JsonDict) -> str:
    turns = (f"{turn['role']}: {turn['content']}" for turn in question.get("messages", ()))
    return question.get("prompt") or "\n".join(turns)


def questions_in(
    reader: TransformerLanguageModelReader, data_path: DataPath, most: Optional[int]
) -> tuple[list[Question], int]:
    """All, or `most` spread over the data; and how many it has. A reference may lie anywhere."""
    hashes = list(dict.fromkeys(hash(key) for key, *_ in _answered(reader, data_path)))
    if most is not None and reader.defaults.fits_generation:
        chosen = {hashes[place] for place in spread_places(len(hashes), most)}
    else:
        chosen = set(hashes[:most])
    found: dict[str, Question] = {}
    for key, kind, question, answer in _answered(reader, data_path):
        if hash(key) in chosen:
            if key not in found:
                found[key] = Question(_text_of(question), kind.prompt_ids(question), kind.end_ids())
            found[key].references.append(answer)
    return list(found.values()), len(hashes)
