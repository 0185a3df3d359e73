"""What an export holds beside its weights, and what it cannot hold."""

import copy
import json
import re
from pathlib import Path
from typing import Mapping, NamedTuple, Optional

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from allennlp_finetune.exporting import usage
from allennlp_finetune.exporting.exportable import Exportable
from allennlp_finetune.hub import ADAPTER_CONFIG, QUANTIZATION_CONFIG
from allennlp_finetune.modeling.heads import TAGGER
from allennlp_finetune.modeling.quantization import kind_of
from allennlp_finetune.modeling.relabelling import HEAD_CONFIG, head_config
from allennlp_finetune.modeling.tasks.spans import Scheme
from allennlp_finetune.modeling.tasks.tagger import tagged_text_of


class Training(NamedTuple):
    """What is known of the run that a model came from."""

    #: A line for each data path.
    data: Mapping[str, str] = {}
    metrics: Mapping[str, object] = {}
    chat_template_kwargs: Mapping[str, object] = {}
    inputs: usage.Inputs = usage.Inputs()
    #: Of the export, as its user named it.
    path: str = "."

    @classmethod
    def of(
        cls, reader: object, data: Mapping[str, str], is_chat: Optional[bool] = None
    ) -> "Training":
        """Without the data at hand, a model with a chat template is taken to have had chats."""
        settings = getattr(reader, "prompt_settings", {})
        template = settings.get("prompt_template") or ""
        inputs = usage.Inputs(
            bool(settings.get("chat_template")) and not template if is_chat is None else is_chat,
            getattr(reader, "takes_pairs", False),
            template,
            getattr(reader, "template_fields", ()),
            getattr(reader, "max_length", 0),
        )
        return cls(data, {}, settings.get("chat_template_kwargs") or {}, inputs)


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
    pads_wrongly = exportable.pads_right and tokenizer.padding_side != "right"
    if not (plain or pads_wrongly or (template and variables)):
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    if pads_wrongly:
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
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
    """A tagger that was not trained on raw text may give it other entities than the predictor."""
    if learned := tagged_text_of(exportable.transformer.config):
        return [f'Give a pipeline aggregation_strategy="{learned.aggregation_strategy}".']
    tags, notes = list(exportable.transformer.config.id2label.values()), []
    scheme = Scheme(tags, needs_prefix=True)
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
            f"{QUANTIZATION_CONFIG}."
            if adapter
            else f"It holds the {kind} base that it was trained on as plain floats."
        )
    if exportable.pipeline == TAGGER.pipeline:
        notes += _how_a_pipeline_groups(exportable)
    if training.inputs.prompt_template:
        notes.append("The example in its README.md applies 'prompt_template'.")
    return notes


def _literal(text: object, language: str = "text") -> str:
    """A block in which Markdown and HTML stay text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", str(text)))])
    return f"{fence}{language}\n{text}\n{fence}"


def _card(exportable: Exportable, training: Training, adapter: bool) -> str:
    provenance = exportable.provenance
    base = provenance.base if provenance else exportable.transformer.config.name_or_path
    commit = provenance.commit if provenance else None
    front = {"library_name": "peft" if adapter else "transformers"}
    if exportable.pipeline:
        front["pipeline_tag"] = exportable.pipeline
    if re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", base) and not Path(base).exists():
        front["base_model"] = base  # the hub refuses a card that names a folder here
    example = usage.example(exportable, training.inputs, adapter, training.path)
    shown = re.compile(r"(best_|initial_validation_|test_)(?!.*_MB$)")
    numbers = {k: v for k, v in training.metrics.items() if isinstance(v, (int, float))}
    sections = {
        "Base": f"{base} at commit {commit}" if commit else base,
        "Data": "\n".join(f"{name}: {summary}" for name, summary in training.data.items()),
        "Metrics": "\n".join(f"{k}: {v:.6g}" for k, v in numbers.items() if shown.match(k)),
        "Prompt template": training.inputs.prompt_template,
    }
    return "\n\n".join(
        [
            "\n".join(["---", *(f"{k}: {json.dumps(v)}" for k, v in front.items()), "---"]),
            f"# {type(exportable.transformer).__name__}, trained with allennlp_finetune",
            *left_out(exportable, training, adapter),
            "## Use",
            _literal("\n\n".join(example), "python"),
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
        exportable.transformer.config.quantization_config.to_json_file(folder / QUANTIZATION_CONFIG)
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
