"""The `transformer_classifier` model."""

import dataclasses
import functools
from typing import Any, Collection, ContextManager, Dict, Optional

import torch
from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.data import TensorDict, Vocabulary
from allennlp.models import Model
from torch import Tensor

from allennlp_finetune.backbone import mean_pooling
from allennlp_finetune.backbone.heads import CLASSIFIER, PROBLEMS, Labels, output_layer
from allennlp_finetune.backbone.pretrained import text_config
from allennlp_finetune.backbone.probes import agree
from allennlp_finetune.backbone.speedups.first_token import (
    Projections,
    find_projections,
    from_first_token,
)
from allennlp_finetune.backbone.speedups.pruning import positions_needed
from allennlp_finetune.base.registration import register, require_choice
from allennlp_finetune.base.transfer import cpu_copy
from allennlp_finetune.tasks.classifier.metrics import LabelMetrics, NumberMetrics
from allennlp_finetune.tasks.classifier.units import Units
from allennlp_finetune.tasks.labelled import losses
from allennlp_finetune.tasks.labelled.annotation import (
    MULTI_LABELS,
    Annotation,
    as_number,
)
from allennlp_finetune.tasks.labelled.head_rows import HeadRows
from allennlp_finetune.tasks.labelled.metrics import CountedMetrics, Wrong
from allennlp_finetune.tasks.labelled.model import LabelledModel, labels_in, real_tokens


@register(Model, "transformer_classifier")
class TransformerClassifier(LabelledModel):
    """transformers' own sequence classifier, for one label, several, or a number."""

    default_predictor = "transformer_classifier"
    head = CLASSIFIER
    _reads_end = False

    def __init__(
        self,
        vocab: Vocabulary,
        model_name: str,
        problem: Optional[str] = None,
        pooling: str = "first",
        **kwargs: Any,
    ) -> None:
        if problem is not None:
            require_choice("problem", problem, PROBLEMS)
        #: None where the labels are to show which problem it is.
        self.given_problem = problem
        require_choice("pooling", pooling, ("first", "mean"))
        self.pools_by_mean = pooling == "mean"
        super().__init__(vocab, model_name, **kwargs)
        if mean_pooling.has_block(self.transformer.config):
            for part in mean_pooling.fixed_parts(self.transformer):
                part.requires_grad_(False)
        self.units = Units(self.has_trained_head) if self.problem == "regression" else None

    def new_metrics(self) -> CountedMetrics:
        if self.problem == "regression":
            return NumberMetrics()
        return LabelMetrics(self.labels, self.problem == "multi_label")

    def _wanted_labels(self) -> Labels:
        if self.given_problem == "regression":
            return Labels(("score",), "regression")
        names = labels_in(self.vocab)
        usual = "multi_label" if labels_in(self.vocab, MULTI_LABELS) else "single_label"
        # Sorted, so that the head does not depend on the order of the data.
        merged = tuple(sorted(set(map(self._speller(names), names))))
        return Labels(merged, self.given_problem or usual, self._is_exact)

    def labels_of(self, example: Annotation) -> list[str]:
        if self.problem == "regression":
            return list(example.labels or ())
        return list(dict.fromkeys(super().labels_of(example)))

    def targets_of(self, example: Annotation) -> list[int]:
        labels = self.labels_of(example)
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

    def standing_alone(self) -> ContextManager[None]:
        if self.units is None:
            return super().standing_alone()
        return self.units.folded_into(output_layer(self.transformer)[1])

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: object) -> None:
        if self.units is not None:
            self.units.expect(state, f"{prefix}units.")
        super()._load_from_state_dict(state, prefix, *args)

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

    def _head_logits(self, batch: TensorDict) -> Tensor:
        ids = batch["input_ids"]
        mask = real_tokens(ids, batch.get("attention_mask"))
        ends = self._ends(cpu_copy(ids), cpu_copy(mask))
        return self._logits(ids, mask, batch.get("token_type_ids"), ends)

    def head_rows(self, batch: TensorDict, logits: Tensor) -> HeadRows:
        examples = batch["examples"]
        ids, owners = list(map(self.targets_of, examples)), torch.arange(len(examples))
        if self.problem == "single_label":
            first = [own[0] for own in ids]
            return self._rows_of_one_label(logits, first, [1.0] * len(ids), owners, examples)
        weights = torch.ones(len(examples))
        if self.units is not None:
            values = [float(example.labels[0]) for example in examples]
            targets = torch.tensor(self.units.standardized(values))[:, None]
        else:
            targets = losses.flags_of(ids, len(self.labels))
            if (of_class := self._weights()) is not None:
                weights = torch.where(targets, of_class, 1.0)
        values_of_rows = logits.detach().float().cpu()
        return HeadRows(self.problem, values_of_rows, targets, weights, owners, examples)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Optional[Tensor] = None,
        token_type_ids: Optional[Tensor] = None,
        examples: Optional[list[Annotation]] = None,
    ) -> Dict[str, Tensor]:
        """`logits`. With labels also the mean `loss`, and its weight as `num_tokens`."""
        inputs = {"attention_mask": attention_mask, "token_type_ids": token_type_ids}
        logits = self._head_logits({"input_ids": input_ids, **inputs})
        outputs = {"logits": logits if self.units is None else self.units.of_data(logits)}
        if examples is None or not self._are_labelled(examples):
            return outputs
        targets, weights = list(map(self.targets_of, examples)), self._weights()
        if self.units is not None:
            values = [float(label) for example in examples for label in example.labels or ()]
            loss = losses.numbers(logits, self.units.standardized(values))
        elif self.problem == "multi_label":
            loss = losses.several_labels(logits, targets, self.label_smoothing, weights)
        else:
            loss = self.one_label_loss(logits, [ids[0] for ids in targets], weights)
        count = functools.partial(self._count, examples, not self.training)
        self.metrics.count(outputs["logits"], count)
        return {"logits": outputs["logits"].detach(), **self._mean(*loss)}

    def _count(self, examples: list[Annotation], keeps_details: bool, logits: Tensor) -> None:
        wrong = self.metrics.wrong
        if self.units is not None:
            for example, found in zip(examples, logits[:, 0].tolist()):
                self.metrics(
                    example, expected := float(self.labels_of(example)[0]), found, keeps_details
                )
                if wrong is not None and expected != found:
                    wrong.append(Wrong(example, [expected], [found]))
            return
        probabilities = self._probabilities(logits)
        chosen = zip(self._chosen(probabilities), probabilities.amax(-1).tolist(), probabilities)
        for example, (found, confidence, chances) in zip(examples, chosen):
            spelled = dataclasses.replace(example, labels=tuple(labels := self.labels_of(example)))
            self.metrics(spelled, found, confidence, keeps_details)
            if wrong is not None and set(found) != set(labels):
                wrong.append(Wrong(example, labels, found, chances.tolist()))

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

    def columns_of(self, label: object, chances: Collection[float]) -> JsonDict:
        """With several labels, the confidence is that of the least certain yes or no."""
        if self.problem == "multi_label":
            return {"prediction": label, "confidence": min(max(one, 1 - one) for one in chances)}
        return {"prediction": label, **({"confidence": max(chances)} if chances else {})}
