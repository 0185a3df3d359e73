"""A tagger's score from logits that cross-validation gave."""

from typing import Sequence

import torch
from allennlp.data import Instance

from allennlp_finetune.data.batches import batches_by_length
from allennlp_finetune.tasks.labelled.annotation import Annotation
from allennlp_finetune.tasks.labelled.head_rows import HeadRows
from allennlp_finetune.tasks.tagger.model import TransformerTagger


def _key(example: Annotation) -> tuple[str, int, int]:
    return example.file, example.record, example.window


def scores_of(
    rows: HeadRows, model: TransformerTagger, instances: Sequence[Instance]
) -> tuple[str, float]:
    """By the model's own metric, which must be empty. `instances` include those of the rows."""
    by_owner: dict[int, list[int]] = {}
    for owner, label in zip(rows.owners.tolist(), rows.values.argmax(1).tolist()):
        by_owner.setdefault(owner, []).append(label)
    best = {_key(rows.examples[owner]): labels for owner, labels in by_owner.items()}
    scored = [one for one in instances if _key(one["examples"].example) in best]
    for _, batch in batches_by_length(scored):
        labels = [label for example in batch["examples"] for label in best[_key(example)]]
        model.count_head_rows(batch, torch.tensor(labels))
    name = model.metrics.default
    return name, model.get_metrics(reset=True)[name]
