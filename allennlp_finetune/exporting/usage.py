"""The example on a model card: plain transformers, giving what the predictor gives.

It defines `predict`. The check at the end of a run executes these same lines.
"""

from typing import NamedTuple

from allennlp_finetune.exporting.exportable import Exportable
from allennlp_finetune.hub import QUANTIZATION_CONFIG
from allennlp_finetune.modeling.heads import CLASSIFIER, TAGGER
from allennlp_finetune.modeling.quantization import kind_of
from allennlp_finetune.modeling.relabelling import HEAD_CONFIG, Labels
from allennlp_finetune.modeling.tasks.tagger import tagged_text_of


class Inputs(NamedTuple):
    """What the model was given in training."""

    is_chat: bool = False
    takes_pairs: bool = False
    prompt_template: str = ""
    template_fields: tuple[str, ...] = ()
    max_length: int = 0


class Example(NamedTuple):
    definitions: str
    call: str


def _opening(exportable: Exportable, adapter: bool, path: str, modules: list[str]) -> list[str]:
    trust = ", trust_remote_code=True" * exportable.hub.trust_remote_code
    auto = getattr(exportable.auto_class, "__name__", "AutoModel")
    lines = [
        f"path = {path!r}",
        f"tokenizer = transformers.AutoTokenizer.from_pretrained(path{trust})",
    ]
    if not adapter:
        lines.append(f"model = transformers.{auto}.from_pretrained(path{trust})")
    else:
        modules, keys = [*modules, "json", "peft"], trust
        if exportable.pipeline:
            lines.append(f'head = json.load(open(f"{{path}}/{HEAD_CONFIG}", encoding="utf-8"))')
            lines.append(
                'head["id2label"] = {int(n): label for n, label in head["id2label"].items()}'
            )
            keys += ", **head"
        if kind_of(exportable.transformer.config):
            lines.append(f'bits = json.load(open(f"{{path}}/{QUANTIZATION_CONFIG}"))')
            keys += ", quantization_config=transformers.BitsAndBytesConfig.from_dict(bits)"
        base = exportable.provenance
        assert base is not None, "only our own models have adapters"
        revision = f", revision={base.commit!r}" * bool(base.commit)
        dtype = f", dtype={str(exportable.transformer.dtype).removeprefix('torch.')!r}"
        lines.append(
            f"model = transformers.{auto}.from_pretrained({base.base!r}{revision}{dtype}{keys})"
        )
        if base.has_own_embeddings:
            rows = len(exportable.transformer.get_input_embeddings().weight)
            lines.append(f"model.resize_token_embeddings({rows}, mean_resizing=False)")
        lines.append(
            "peft.PeftModel.from_pretrained(model, path)  # puts the adapter into the model"
        )
        if exportable.generates:
            lines.append(
                "model.generation_config = transformers.GenerationConfig.from_pretrained(path)"
            )
    return [*(f"import {name}" for name in sorted({*modules, "transformers"})), "", *lines]


def _classifier(exportable: Exportable, inputs: Inputs) -> tuple[list[str], str]:
    answer = {
        "single_label": 'scores[0]["label"]',
        "multi_label": 'sorted(one["label"] for one in scores if one["score"] > 0.5)',
        "regression": 'scores[0]["score"]',
    }[Labels.of_config(exportable.transformer.config).problem]
    pair = '{"text": text, "text_pair": text_pair} if text_pair else text'
    lines = [
        'pipe = transformers.pipeline("text-classification", model, tokenizer=tokenizer)',
        "",
        f"def predict(text{', text_pair' * inputs.takes_pairs}):",
        f"    inputs = [{pair if inputs.takes_pairs else 'text'}]",
        "    (scores,) = pipe(inputs, truncation=True, top_k=None)",
        f"    return {answer}",
    ]
    return lines, '"Your text"' + ', "Its pair"' * inputs.takes_pairs


def _tagger(exportable: Exportable) -> tuple[list[str], str]:
    learned = tagged_text_of(exportable.transformer.config)
    strategy = learned.aggregation_strategy if learned else "first"
    lines = [
        'pipe = transformers.pipeline("token-classification", model, tokenizer=tokenizer)',
        "",
        "def predict(sentence):",
        "    entities = []",
        f'    for one in pipe(sentence, aggregation_strategy="{strategy}"):',
        '        text = sentence[one["start"] : one["end"]]',
        '        start, text = one["end"] - len(text.lstrip()), text.strip()',
        "        if text:",
        '            place = {"start": start, "end": start + len(text)}',
        '            entities.append({"type": one["entity_group"], "text": text, **place})',
        "    return entities",
    ]
    return lines, '"Your sentence."'


def _generator(exportable: Exportable, inputs: Inputs) -> tuple[list[str], str]:
    has_encoder = exportable.transformer.config.is_encoder_decoder
    if inputs.is_chat:
        lines = [
            "def predict(messages, tools=None, **options):",
            "    inputs = tokenizer.apply_chat_template(",
            "        messages, tools, add_generation_prompt=True, return_dict=True,",
            '        return_tensors="pt",',
            "    )",
        ]
        argument = '[{"role": "user", "content": "Your message"}]'
    else:
        cut = f", truncation=True, max_length={inputs.max_length}" * has_encoder
        lines = [
            "def predict(prompt, **options):",
            '    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False'
            f"{cut})",
        ]
        argument = '"Your prompt"'
    lines.append("    (ids,) = model.generate(**inputs.to(model.device), **options)")
    lines += ['    ids = ids[inputs["input_ids"].size(1) :]'] * (not has_encoder)
    lines.append(
        "    return tokenizer.decode(ids, skip_special_tokens=True, "
        "clean_up_tokenization_spaces=False)"
    )
    if not inputs.prompt_template:
        return ["", *lines], argument
    template = [
        "environment = jinja2.sandbox.SandboxedEnvironment(keep_trailing_newline=True)",
        f"template = environment.from_string({inputs.prompt_template!r})",
        f"record = { {name: f'Your {name}' for name in inputs.template_fields} }",
    ]
    return [*template, "", *lines], 'template.render({"record": record, **record})'


def _encoder(exportable: Exportable) -> tuple[list[str], str]:
    if getattr(exportable.auto_class, "__name__", "") != "AutoModelForMaskedLM":
        states = '    return model(**tokenizer(text, return_tensors="pt"))[0]'
        return ["", "def predict(text):", states], '"Your text"'
    lines = [
        'pipe = transformers.pipeline("fill-mask", model, tokenizer=tokenizer)',
        "",
        "def predict(text):",
        '    return pipe(text)[0]["token_str"].strip()',
    ]
    return lines, repr(f"Your {exportable.tokenizer.mask_token} is here.")


def example(exportable: Exportable, inputs: Inputs, adapter: bool, path: str) -> Example:
    modules = []
    if exportable.pipeline == CLASSIFIER.pipeline:
        lines, argument = _classifier(exportable, inputs)
    elif exportable.pipeline == TAGGER.pipeline:
        lines, argument = _tagger(exportable)
    elif exportable.generates:
        lines, argument = _generator(exportable, inputs)
        modules = ["jinja2.sandbox"] * bool(inputs.prompt_template)
    else:
        lines, argument = _encoder(exportable)
    opening = _opening(exportable, adapter, path, modules)
    return Example("\n".join([*opening, *lines]), f"print(predict({argument}))")
