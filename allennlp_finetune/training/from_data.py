"""Gives our models the settings that follow from their data. Archives and exports carry them."""

import itertools
from collections import Counter
from typing import Iterator, Optional

import torch
from allennlp.data import Batch, DataLoader
from allennlp.models import Model
from allennlp.nn.util import move_to_device

from allennlp_finetune.data.labelled.reader import (
    LabelledReader,
    TransformerClassifierReader,
    TransformerTaggerReader,
)
from allennlp_finetune.data.reader import TransformerLanguageModelReader
from allennlp_finetune.defaults import Defaults
from allennlp_finetune.modeling.model import TransformerLanguageModel
from allennlp_finetune.modeling.placement import is_empty
from allennlp_finetune.modeling.relabelling import output_layer
from allennlp_finetune.modeling.tasks.classifier import TransformerClassifier
from allennlp_finetune.modeling.tasks.example import Example, ExampleField
from allennlp_finetune.modeling.tasks.model import TaskModel
from allennlp_finetune.modeling.tasks.tagger import TransformerTagger
from allennlp_finetune.training.loop.seeding import preserved_random_state
from allennlp_finetune.training.parallel import workers

_ROWS_TRIED = 32


def _examples(loader: DataLoader) -> Iterator[Example]:
    """This worker's share of the rows that training will see."""
    with preserved_random_state():
        for instance in loader.iter_instances():
            yield from (f.example for f in instance.fields.values() if isinstance(f, ExampleField))


def _outputs(model: TransformerClassifier, loader: DataLoader, count: int) -> list[float]:
    """What a regression gives for rows from all over this worker's `count`."""
    own, was_training = [], model.training
    with preserved_random_state(), torch.no_grad():
        step = max(1, count // _ROWS_TRIED)
        for row in itertools.islice(loader.iter_instances(), 0, None, step):
            inputs = {**Batch([row]).as_tensor_dict(), "examples": None}
            own.append(model.eval()(**move_to_device(inputs, model.transformer.device))["logits"])
    model.train(was_training)
    return [one for share in workers.gather(list(map(float, own))) for one in share]


def _balance_classes(model: TaskModel, loader: DataLoader) -> None:
    counts, rows = Counter[str](), 0
    for example in _examples(loader):
        rows += 1
        for label, share in model.trained_labels(example):
            counts[label] += share  # type: ignore[assignment]
    shares = workers.gather((counts, rows))
    model.balance(sum((one for one, _ in shares), Counter()), sum(rows for _, rows in shares))


def _set_up_task(
    model: TaskModel, train: DataLoader, validation: Optional[DataLoader], defaults: Defaults
) -> None:
    reader = getattr(train, "reader", None)
    if isinstance(reader, TransformerClassifierReader):
        # A pipeline that is asked to truncate then does so where training did.
        model.tokenizer.model_max_length = reader.max_length
    if isinstance(reader, LabelledReader) and defaults.escapes_special_tokens:
        model.tokenizer.init_kwargs["split_special_tokens"] = not reader.parses_special_tokens
        model.tokenizer.split_special_tokens = not reader.parses_special_tokens
    if model.is_balanced:
        _balance_classes(model, train)
    if isinstance(model, TransformerTagger) and isinstance(reader, TransformerTaggerReader):
        alike = (one for one in (train, validation) if getattr(one, "reader", None) is reader)
        if defaults.tags_raw_text:
            model.note_tagged_text(reader.tagged_text(*(one.data_path for one in alike if one)))
    if isinstance(model, TransformerClassifier) and model.units and defaults.scales_targets:
        own = [float(label) for example in _examples(train) for label in example.labels or ()]
        targets = [target for share in workers.gather(own) for target in share]
        if model.is_sharded or not is_empty(model):
            is_tried = model.units.awaits_outputs and not model.is_sharded
            outputs = _outputs(model, train, len(own)) if is_tried else []
            model.units.fit(targets, output_layer(model.transformer)[1], outputs)


def take_settings(
    model: Model, train: DataLoader, validation: Optional[DataLoader], defaults: Defaults
) -> None:
    """Every worker must call this."""
    reader = getattr(train, "reader", None)
    if isinstance(model, TaskModel):
        _set_up_task(model, train, validation, defaults)
    if isinstance(model, TransformerLanguageModel) and isinstance(
        reader, TransformerLanguageModelReader
    ):
        if reader.chat_template is not None:
            model.tokenizer.chat_template = reader.chat_template
        model.stop_at(reader.answer_ends(train.data_path))
        if defaults.fits_generation and reader.has_prompts(train.data_path):
            model.learn_to_generate(reader.answers_in(train.data_path))
        # They were checked to be alike, and a SentencePiece vocabulary takes about 1 KB a token.
        reader.tokenizer = model.tokenizer
