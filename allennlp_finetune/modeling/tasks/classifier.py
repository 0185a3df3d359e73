"""The `transformer_classifier` model."""

import functools
from typing import Any, Dict, Optional

import torch
from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.data import Vocabulary
from allennlp.models import Model
from torch import Tensor

from allennlp_finetune.modeling.heads import CLASSIFIER
from allennlp_finetune.modeling.probes import agree
from allennlp_finetune.modeling.relabelling import PROBLEMS, Labels
from allennlp_finetune.modeling.speedups.first_token import (
    Projections,
    find_projections,
    from_first_token,
)
from allennlp_finetune.modeling.speedups.pruning import positions_needed
from allennlp_finetune.modeling.tasks import losses
from allennlp_finetune.modeling.tasks.example import (
    MULTI_LABELS,
    Example,
    are_measurements,
    as_number,
)
from allennlp_finetune.modeling.tasks.metrics import LabelMetrics, NumberMetrics
from allennlp_finetune.modeling.tasks.model import TaskModel, labels_in, real_tokens
from allennlp_finetune.pretrained import text_config
from allennlp_finetune.registration import register, require_choice


@register(Model, "transformer_classifier")
class TransformerClassifier(TaskModel):
    """transformers' own sequence classifier, for one label, several, or a number."""

    default_predictor = "transformer_classifier"
    head = CLASSIFIER
    _reads_end = False

    def __init__(
        self, vocab: Vocabulary, model_name: str, problem: Optional[str] = None, **kwargs: Any
    ) -> None:
        if problem is not None:
            require_choice("problem", problem, PROBLEMS)
        self._given_problem = problem
        super().__init__(vocab, model_name, **kwargs)
        if self.problem == "regression":
            self._metrics = NumberMetrics()
        else:
            self._metrics = LabelMetrics(self.labels, self.problem == "multi_label")

    def _wanted_labels(self) -> Labels:
        names, problem = labels_in(self.vocab), self._given_problem
        if problem is None and are_measurements(names):
            raise ConfigurationError(
                f"The labels are {len(names):,} different numbers, such as {names[1]}. Set the "
                'model\'s \'problem\' to "regression", or to "single_label" if each is a class.'
            )
        if problem == "regression":
            return Labels(("score",), problem)
        usual = "multi_label" if labels_in(self.vocab, MULTI_LABELS) else "single_label"
        return Labels(names, problem or usual)

    def targets_of(self, example: Example) -> list[int]:
        labels = example.labels or ()
        if self.problem != "multi_label" and len(labels) != 1:
            raise ConfigurationError(
                f"{example.place}: this record has {len(labels) or 'no'} labels, and the model's "
                f"'problem' is {self.problem!r}. Give it one, or set 'problem' to \"multi_label\"."
            )
        if self.problem != "regression":
            return super().targets_of(example)
        if as_number(labels[0]) is None:
            raise ConfigurationError(
                f"{example.place}: the label is {labels[0]!r}, but a regression needs a number, "
                "such as 3.5. Correct it, or remove the record."
            )
        return []

    def _find_prunable(self, inputs: dict[str, Tensor]) -> list[str]:
        ends = ([0], [inputs["input_ids"].size(1) - 1])
        needed = positions_needed(self.transformer, inputs, None)
        self._reads_end = ends[1] in needed.values()
        return [name for name, positions in needed.items() if positions in ends]

    def _probe_last_attention(self) -> Optional[Projections]:
        if self._reads_end or not self._prunable:
            return None
        ids = self._sample()
        run = functools.partial(self._run, ids, ids >= 0, None)
        with torch.no_grad(), torch.random.fork_rng([]):
            found, expected = find_projections(self.transformer, self._prunable, run), run()
            with from_first_token(self.transformer, found):
                return found if agree(expected, run()) else None

    def _ends(self, ids: Tensor, mask: Tensor) -> Tensor:
        """A decoder is read at its last token, or before it if that is also its padding token."""
        places = torch.arange(ids.size(1), device=ids.device)
        is_read = (places == 0).expand_as(ids)
        if self._reads_end:
            is_text = mask & (ids != text_config(self.transformer.config).pad_token_id)
            for one in (mask, is_text):
                is_read = is_read | (places == (places * one).amax(1, keepdim=True))
        return is_read

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Optional[Tensor] = None,
        token_type_ids: Optional[Tensor] = None,
        examples: Optional[list[Example]] = None,
    ) -> Dict[str, Tensor]:
        """`logits`. With labels also the mean `loss`, and its weight as `num_tokens`."""
        mask = real_tokens(input_ids, attention_mask)
        logits = self._logits(input_ids, mask, token_type_ids, self._ends(input_ids, mask))
        if examples is None or not self._are_labelled(examples):
            return {"logits": logits}
        targets, keys = (
            list(map(self.targets_of, examples)),
            (self.label_smoothing, self._weights()),
        )
        if self.problem == "regression":
            values = [float(label) for example in examples for label in example.labels or ()]
            loss = losses.numbers(logits, values)
            for example, gold, found in zip(examples, values, logits[:, 0].tolist()):
                self._metrics(example, gold, found, not self.training)
        else:
            if self.problem == "multi_label":
                loss = losses.several_labels(logits, targets, *keys)
            else:
                loss = losses.one_label(logits, [ids[0] for ids in targets], *keys)
            probabilities = self._probabilities(logits)
            chosen = zip(self._chosen(probabilities), probabilities.amax(-1).tolist())
            for example, (found, confidence) in zip(examples, chosen):
                self._metrics(example, found, confidence, not self.training)
        return {"logits": logits.detach(), **self._mean(*loss)}

    def _probabilities(self, logits: Tensor) -> Tensor:
        logits = logits.detach().float().cpu()
        return logits.sigmoid() if self.problem == "multi_label" else logits.softmax(-1)

    def _chosen(self, probabilities: Tensor) -> list[list[str]]:
        if self.problem == "single_label":
            return [[self.labels[index]] for index in probabilities.argmax(-1).tolist()]
        rows = (probabilities > 0.5).tolist()
        return [[label for label, applies in zip(self.labels, row) if applies] for row in rows]

    def make_output_human_readable(self, output_dict: JsonDict) -> JsonDict:
        """Adds `label`, and for classes `probs` by label."""
        logits = output_dict["logits"]
        if self.problem == "regression":
            return {**output_dict, "label": logits[:, 0].tolist()}
        probabilities = self._probabilities(logits)
        chosen = self._chosen(probabilities)
        return {
            **output_dict,
            "label": chosen if self.problem == "multi_label" else [one[0] for one in chosen],
            "probs": [dict(zip(self.labels, row)) for row in probabilities.tolist()],
        }
