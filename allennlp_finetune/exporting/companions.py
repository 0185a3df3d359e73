"""What an export holds beside its weights, and what it cannot hold."""

import copy
import json
import re
from pathlib import Path
from typing import Mapping, NamedTuple

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from allennlp_finetune.exporting.exportable import Exportable
from allennlp_finetune.hub import ADAPTER_CONFIG
from allennlp_finetune.modeling.heads import TAGGER
from allennlp_finetune.modeling.quantization import kind_of
from allennlp_finetune.modeling.relabelling import HEAD_CONFIG, head_config
from allennlp_finetune.modeling.tasks.spans import Scheme

_QUANTIZATION = "quantization_config.json"


class Training(NamedTuple):
    """What is known of the run that a model came from."""

    #: A line for each data path.
    data: Mapping[str, str] = {}
    metrics: Mapping[str, object] = {}
    chat_template_kwargs: Mapping[str, object] = {}
    prompt_template: str = ""

    @classmethod
    def of(cls, reader: object, data: Mapping[str, str]) -> "Training":
        settings = getattr(reader, "prompt_settings", {})
        variables, template = settings.get("chat_template_kwargs"), settings.get("prompt_template")
        return cls(data, {}, variables or {}, template or "")


def _with_defaults(template: str, variables: Mapping[str, object]) -> str:
    """Python's literals are Jinja's too, and Jinja trims the line break after each block."""
    lines = [
        # transformers always passes its special tokens, and None for `documents`.
        f"{{% set {name} = {value!r} %}}\n"
        if name.endswith("_token")
        else f"{{% set {name} = {value!r} if {name} | default(none) is none else {name} %}}\n"
        for name, value in variables.items()
        if name.isidentifier()
    ]
    return "".join(lines) + template


def _tokenizer_to_ship(exportable: Exportable, training: Training) -> PreTrainedTokenizerBase:
    tokenizer, variables = exportable.tokenizer, training.chat_template_kwargs
    ends = getattr(getattr(exportable.transformer, "generation_config", None), "eos_token_id", None)
    added = getattr(tokenizer, "added_tokens_decoder", {})
    plain = (
        [added[i] for i in ends if i in added and not added[i].special]
        if type(ends) is list
        else []
    )
    template = getattr(tokenizer, "chat_template", None)
    if not plain and not (template and variables):
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    # A pipeline leaves an end token out of its text only if that token is special.
    options = ("single_word", "lstrip", "rstrip", "normalized")
    special = [
        AddedToken(t.content, special=True, **{k: getattr(t, k) for k in options}) for t in plain
    ]
    tokenizer.add_tokens(special, special_tokens=True)
    if isinstance(template, dict):
        tokenizer.chat_template = {n: _with_defaults(t, variables) for n, t in template.items()}
    elif template:
        tokenizer.chat_template = _with_defaults(template, variables)
    return tokenizer


def _how_a_pipeline_groups(exportable: Exportable) -> list[str]:
    """It gives each token the predictor's tag, but has rules of its own for words and entities."""
    tags, notes = list(exportable.transformer.config.id2label.values()), []
    scheme = Scheme(tags)
    if scheme.marks_spans and any(
        scheme.parse(tag) and tag[:2] not in ("B-", "I-") for tag in tags
    ):
        notes.append(
            "A pipeline's 'aggregation_strategy' knows only B- and I- tags, and would break these "
            "entities up. Read its tags without one, or use `allennlp predict`."
        )
    model = exportable.tokenizer.backend_tokenizer.model
    if not getattr(model, "continuing_subword_prefix", None):
        notes.append(
            "With this tokenizer, a pipeline's 'aggregation_strategy' parts words only at spaces, "
            "so put spaces around punctuation."
        )
    return notes


def left_out(exportable: Exportable, training: Training, adapter: bool) -> list[str]:
    notes = []
    if exportable.other_modules:
        names = ", ".join(exportable.other_modules)
        notes.append(
            f"It is the transformer alone. The head is left out ({names}), so a pipeline for a "
            "task would make up a random one. To predict, use the archive with `allennlp predict`."
        )
    if adapter and exportable.pipeline:
        notes.append(
            f"It is the adapter and the head alone. Open its base with the keys in {HEAD_CONFIG}."
        )
    elif adapter:
        notes.append(
            "It is the adapter alone, and needs its base. peft does not read its "
            "generation_config.json, so give that to `generate` for the end tokens."
        )
    if kind := kind_of(exportable.transformer.config):
        notes.append(
            f"It was trained on a base in {kind}. Open that with the BitsAndBytesConfig in "
            f"{_QUANTIZATION}."
            if adapter
            else f"It holds the {kind} base that it was trained on as plain floats."
        )
    if exportable.pipeline == TAGGER.pipeline:
        notes += _how_a_pipeline_groups(exportable)
    if training.prompt_template:
        notes.append("It does not apply 'prompt_template', which its README.md has.")
    return notes


def _literal(text: object) -> str:
    """A block in which Markdown and HTML stay text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", str(text)))])
    return f"{fence}text\n{text}\n{fence}"


def _card(exportable: Exportable, training: Training, adapter: bool) -> str:
    provenance = exportable.provenance
    base = provenance.base if provenance else exportable.transformer.config.name_or_path
    commit = provenance.commit if provenance else None
    front = {"library_name": "peft" if adapter else "transformers"}
    if exportable.pipeline:
        front["pipeline_tag"] = exportable.pipeline
    if re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", base) and not Path(base).exists():
        front["base_model"] = base  # the hub refuses a card that names a folder here
    shown = re.compile(r"(best_|initial_validation_|test_)(?!.*_MB$)")
    numbers = {k: v for k, v in training.metrics.items() if isinstance(v, (int, float))}
    sections = {
        "Base": f"{base} at commit {commit}" if commit else base,
        "Data": "\n".join(f"{name}: {summary}" for name, summary in training.data.items()),
        "Metrics": "\n".join(f"{k}: {v:.6g}" for k, v in numbers.items() if shown.match(k)),
        "Prompt template": training.prompt_template,
    }
    return "\n\n".join(
        [
            "\n".join(["---", *(f"{k}: {json.dumps(v)}" for k, v in front.items()), "---"]),
            f"# {type(exportable.transformer).__name__}, trained with allennlp_finetune",
            *left_out(exportable, training, adapter),
            *(f"## {title}\n\n{_literal(text)}" for title, text in sections.items() if text),
        ]
    )


def write_companions(
    exportable: Exportable, training: Training, adapter: bool, folder: Path
) -> None:
    _tokenizer_to_ship(exportable, training).save_pretrained(str(folder))
    generation_config = getattr(exportable.transformer, "generation_config", None)
    if adapter and generation_config is not None:
        generation_config.to_json_file(folder / "generation_config.json")
    if adapter and exportable.pipeline:
        keys = json.dumps(head_config(exportable.transformer.config), indent=2)
        (folder / HEAD_CONFIG).write_text(keys, encoding="utf-8")
    if adapter and kind_of(exportable.transformer.config):
        exportable.transformer.config.quantization_config.to_json_file(folder / _QUANTIZATION)
    outer = exportable.provenance and exportable.provenance.outer_config
    if outer and not adapter:
        inner = json.loads((folder / "config.json").read_bytes())
        tie = {"tie_word_embeddings": inner.get("tie_word_embeddings", False)}
        whole = json.dumps({**outer, **tie, "text_config": inner}, indent=2)
        (folder / "config.json").write_text(whole, encoding="utf-8")
    files = exportable.provenance.files if exportable.provenance else {}
    for name, text in {**files, "README.md": _card(exportable, training, adapter) + "\n"}.items():
        if name != ADAPTER_CONFIG:
            (folder / Path(name).name).write_text(text, encoding="utf-8", errors="replace")
