"""What the classifier and the tagger share: their keys, their labels, and the pass to logits."""

import inspect
import logging
from contextlib import nullcontext
from typing import Any, Callable, Dict, Iterable, Mapping, Optional, Sequence

import torch
from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.data import TensorDict, Vocabulary
from torch import Tensor

from allennlp_finetune.backbone import loading
from allennlp_finetune.backbone.heads import Head, Labels, output_layer
from allennlp_finetune.backbone.mean_pooling import without_attention
from allennlp_finetune.backbone.model import TransformerModel
from allennlp_finetune.backbone.objectives import NO_TARGET
from allennlp_finetune.backbone.pretrained import text_config
from allennlp_finetune.backbone.probes import agree
from allennlp_finetune.backbone.speedups.first_token import Projections, from_first_token
from allennlp_finetune.backbone.speedups.linear import onednn_products
from allennlp_finetune.backbone.speedups.pruning import only_at, widest
from allennlp_finetune.base.registration import require, suggestion
from allennlp_finetune.base.spelling import Spellings
from allennlp_finetune.base.transfer import cpu_copy
from allennlp_finetune.tasks.labelled import losses
from allennlp_finetune.tasks.labelled.annotation import EXACT_LABELS, LABELS, Annotation
from allennlp_finetune.tasks.labelled.head_rows import HeadRows
from allennlp_finetune.tasks.labelled.metrics import CountedMetrics

logger = logging.getLogger(__name__)

_SAMPLE = "the cat sat on the mat"
_PADDING_PROBED = 5


def labels_in(vocab: Vocabulary, namespace: str = LABELS) -> tuple[str, ...]:
    """AllenNLP numbers the commonest first."""
    is_there = namespace in vocab.get_namespaces()
    numbered = vocab.get_index_to_token_vocabulary(namespace) if is_there else {}
    return tuple(numbered[index] for index in sorted(numbered))


def real_tokens(ids: Tensor, attention_mask: Optional[Tensor]) -> Tensor:
    return (torch.ones_like(ids) if attention_mask is None else attention_mask).bool()


class LabelledModel(TransformerModel):
    head: Head
    # What the probes find.
    ignores_padding = True
    #: Layers that are needed only where the head reads.
    _prunable: Sequence[str] = ()
    #: Those of them whose output can stay without the other positions.
    _inner: Sequence[str] = ()
    _last_attention: Optional[Projections] = None

    def __init__(
        self, vocab: Vocabulary, model_name: str, class_weights: Any = None, **kwargs: Any
    ) -> None:
        self._given_class_weights = class_weights
        super().__init__(vocab, model_name, **kwargs)

    def _wanted_head(self) -> tuple[str, Labels]:
        is_exact = labels_in(self.vocab, EXACT_LABELS) or not self.defaults.merges_labels
        self._is_exact = bool(is_exact)
        return self.head.name, self._wanted_labels()

    def _set_up(self) -> None:
        class_weights = self._given_class_weights
        labels = Labels.of_config(self.transformer.config)
        #: In the order of the logits.
        self.labels, self.problem = labels.names, labels.problem
        self._ids = {label: index for index, label in enumerate(self.labels)}
        self._usual = self._speller(self.labels)
        self._unseen: set[str] = set()
        self._set_up_labels()
        if not self.awaits_stored_weights:
            self._say_what_is_merged()
        self._check_loss_keys(class_weights)
        #: Whether the class weights follow the training data's counts.
        self.is_balanced = class_weights == "balanced"
        self.register_buffer("class_weights", self._given_weights(class_weights))
        accepted = inspect.signature(self.transformer.forward).parameters
        self._takes_types = "token_type_ids" in accepted
        self._options: JsonDict = {"use_cache": False} if "use_cache" in accepted else {}
        self._options["return_dict"] = True
        self.__dict__.update(self._probed(self._probe, dict))
        self.runs_by_length = not self.ignores_padding
        self._metrics = self.new_metrics()  # a checkpoint knows its state by this name

    def _wanted_labels(self) -> Labels:
        """Those of the data. With none, the checkpoint's own head is used."""
        raise NotImplementedError

    def _set_up_labels(self) -> None:
        """Once the head has its labels."""

    def _speller(self, labels: Iterable[str]) -> Callable[[str], str]:
        """From any spelling to the first one among `labels`."""
        return str if self._is_exact else Spellings(labels).usual

    def label_for(self, label: str, is_exact: bool = False) -> str:
        """The head's label for one of the data. One that it lacks stays as it is."""
        return label if is_exact or label in self._ids else self._usual(label)

    def _say_what_is_merged(self) -> None:
        usual: dict[str, str] = {}
        pairs = (
            (one, usual.setdefault(self._merged_as(one), one)) for one in labels_in(self.vocab)
        )
        merged = [f"{one!r} as {first!r}" for one, first in pairs if one != first]
        if merged:
            rest = f", and {len(merged) - 10:,} more" * (len(merged) > 10)
            logger.info(
                f"Labels that differ only in spelling are one: reading {', '.join(merged[:10])}"
                f"{rest}. To keep them apart, set the reader's 'exact_labels' to true."
            )

    def _merged_as(self, label: str) -> str:
        return label if self.problem == "regression" else self.label_for(label)

    def _check_loss_keys(self, class_weights: object) -> None:
        smoothing = self.label_smoothing
        if self.problem == "regression":
            require(not smoothing, "label_smoothing", smoothing, "left out in a regression")
            require(
                class_weights is None, "class_weights", class_weights, "left out in a regression"
            )
        else:
            most = 1 - 1 / (len(self.labels) if self.problem == "single_label" else 2)
            expected = f"below {most:.3g}, where the target is no likelier than the other labels"
            require(smoothing < most, "label_smoothing", smoothing, expected)

    def _given_weights(self, given: object) -> Optional[Tensor]:
        if given is None or given == "balanced":
            return None if given is None else torch.zeros(len(self.labels))
        example = '"balanced", or weights by label, such as { spam: 3 }'
        require(isinstance(given, Mapping), "class_weights", given, example)
        weights = {self.label_for(str(k)): v for k, v in given.items()}  # type: ignore[attr-defined]
        for label, weight in weights.items():
            if label not in self._ids:
                raise ConfigurationError(
                    f"'class_weights' names {label!r}, which is no label of the data."
                    f"{suggestion(str(label), self.labels)}"
                )
            is_valid = type(weight) in (int, float) and 0 <= weight < float("inf")
            require(is_valid, f"class_weights.{label}", weight, "a number from 0")
        values = torch.tensor([float(weights.get(label, 1)) for label in self.labels])
        require(bool(values.any()), "class_weights", weights, "above 0 for some label")
        return values

    def balance(self, counts: Mapping[str, float], rows: int) -> None:
        """From the training data, as in scikit-learn. A label of no row, or of all, gets 1."""
        seen = torch.tensor([float(counts.get(label, 0)) for label in self.labels])
        if self.problem == "multi_label":
            weights = ((rows - seen) / seen).masked_fill(seen == rows, 1)
        else:
            weights = seen.sum() / (seen.count_nonzero() * seen)
        self.class_weights.copy_(weights.masked_fill(seen == 0, 1))

    def _weights(self) -> Optional[Tensor]:
        if self.is_balanced and not cpu_copy(self.class_weights).any():
            raise ConfigurationError(
                "'class_weights' is \"balanced\", but no trainer has counted the labels. Give the "
                "weights by label, or use the trainer 'finetune'."
            )
        return None if self.class_weights is None else cpu_copy(self.class_weights).float()

    def _sample(self) -> Tensor:
        ids = self.tokenizer(_SAMPLE, return_tensors="pt")["input_ids"]
        ids = ids[:, -(self.position_limit or 2**20) + _PADDING_PROBED :]
        return ids.to(self.transformer.device)

    def _probe(self) -> JsonDict:
        """The attributes that the probes set."""
        before = set(vars(self))
        self.ignores_padding = self._probe_padding()
        self._prunable = self._probe_pruning() if self.ignores_padding and self.speedups else []
        self._inner = self._probe_inner(widest(self.transformer, self._prunable))
        self._last_attention = self._probe_last_attention()
        return {name: value for name, value in vars(self).items() if name not in before}

    def _probe_padding(self) -> bool:
        """XLNet is read at the row's end, and FNet has no mask."""
        ids = self._sample().repeat(2, 1)
        padded = torch.nn.functional.pad(ids, (0, _PADDING_PROBED), value=-1)
        with torch.no_grad(), torch.random.fork_rng([]):
            self.eval()
            alone, found = (self._run(one, one >= 0, None) for one in (ids, padded))
        return agree(alone, found[:, : alone.size(1)] if found.dim() == 3 else found)

    def _inputs(self, ids: Tensor, mask: Tensor, types: Optional[Tensor]) -> dict[str, Tensor]:
        padding = text_config(self.transformer.config).pad_token_id
        inputs = {"input_ids": ids.masked_fill(~mask, padding), "attention_mask": mask.long()}
        if types is not None and self._takes_types:
            inputs["token_type_ids"] = types
        return {**inputs, **self._options}

    def _run(self, ids: Tensor, mask: Tensor, types: Optional[Tensor]) -> Tensor:
        return self.transformer(**self._inputs(ids, mask, types)).logits

    def _find_prunable(self, inputs: dict[str, Tensor]) -> list[str]:
        raise NotImplementedError

    def _probe_pruning(self) -> list[str]:
        ids = self._sample()
        with torch.random.fork_rng([]):
            return self._find_prunable(self._inputs(ids, ids >= 0, None))

    def _probe_inner(self, candidates: list[str]) -> list[str]:
        if not candidates:
            return []
        ids = self._sample().repeat(2, 1)
        is_read = torch.zeros_like(ids, dtype=torch.bool)
        is_read[:, [0, -1]] = True

        def logits(inner: list[str]) -> Tensor:
            with only_at(self.transformer, self._prunable, is_read, inner):
                return self._run(ids, ids >= 0, None)

        with torch.no_grad(), torch.random.fork_rng([]):
            try:
                return candidates if agree(logits([]), logits(candidates)) else []
            except (RuntimeError, ValueError, IndexError):  # the model needs the batch's shape
                return []

    def _probe_last_attention(self) -> Optional[Projections]:
        """For a head that reads the first token alone."""
        return None

    def _logits(
        self, ids: Tensor, mask: Tensor, types: Optional[Tensor], is_read: Tensor
    ) -> Tensor:
        """`is_read`, on the CPU, marks the positions that the head may read."""
        self.apply_speedups()
        self.check_length(ids.size(1))
        if not self.ignores_padding:
            return self._run_by_length(ids, mask, types)
        # A block that is recomputed during the backward pass would miss the speed-ups.
        if not self.speedups or (self.training and loading.is_checkpointing(self.transformer)):
            return self._run(ids, mask, types)
        pruned = only_at(self.transformer, self._prunable, is_read, self._inner)
        first_token = from_first_token(self.transformer, self._last_attention)
        mean = nullcontext() if self.is_sharded else without_attention(self.transformer, mask)
        with pruned, first_token, mean, onednn_products(self.transformer, not self.is_sharded):
            return self._run(ids, mask, types)

    def _run_by_length(self, ids: Tensor, mask: Tensor, types: Optional[Tensor]) -> Tensor:
        """Rows of one length go together, so that a row's result is the same in any batch."""
        lengths, parts = mask.sum(1), []
        for length in lengths.unique().tolist():
            own = lengths == length, slice(0, length)
            logits = self._run(ids[own], mask[own], None if types is None else types[own])
            room = (0, 0, 0, ids.size(1) - length) if logits.dim() == 3 else (0, 0)
            parts.append(torch.nn.functional.pad(logits, room))
        return torch.cat(parts)[lengths.sort(stable=True).indices.argsort()]

    def _head_logits(self, batch: TensorDict) -> Tensor:
        """What the output layer gives, where the task reads it."""
        raise NotImplementedError

    def head_rows(self, batch: TensorDict, logits: Tensor) -> HeadRows:
        """Those of a labelled batch that have a target."""
        raise NotImplementedError

    def head_features(self, batch: TensorDict) -> HeadRows:
        """The output layer hands its input on, so the model's own code finds the positions."""
        layer = output_layer(self.transformer)[1]
        with layer.register_forward_hook(lambda _, args, output: args[0], prepend=True):
            return self.head_rows(batch, self._head_logits(batch))

    def _rows_of_one_label(
        self,
        values: Tensor,
        ids: list[int],
        shares: list[float],
        owners: Tensor,
        examples: list[Annotation],
    ) -> HeadRows:
        targets, weights = torch.tensor(ids, dtype=torch.long), torch.tensor(shares)
        if (of_class := self._weights()) is not None:
            weights *= of_class[targets.clamp(min=0)]
        rows = HeadRows(
            self.problem, values.detach().float().cpu(), targets, weights, owners, examples
        )
        return rows.at(targets != NO_TARGET)

    def is_expected(self, label: str, known: Iterable[str]) -> bool:
        """Whether a label that training lacks is no sign of a mistake."""
        return False

    def _id_of(self, label: str, example: Annotation) -> int:
        if label in self._ids:
            return self._ids[label]
        if not label:
            return NO_TARGET
        problem = f"{example.place}: the model has no label {label!r}."
        if not (example.may_have_unseen_labels or self.is_expected(label, self.labels)):
            raise ConfigurationError(
                f"{problem}{suggestion(label, self.labels)} Correct it, or set the reader's "
                "'allow_unseen_labels' to true, and it counts as wrong."
            )
        if label not in self._unseen:
            self._unseen.add(label)
            logger.warning(f"{problem} It counts as wrong, and adds nothing to the loss.")
        return NO_TARGET

    def labels_of(self, example: Annotation) -> list[str]:
        """Its labels, under the head's names."""
        return [self.label_for(one, example.has_exact_labels) for one in example.labels or ()]

    def trained_labels(self, example: Annotation) -> Iterable[tuple[str, float]]:
        """The labels that its loss has, each with its share."""
        return ((label, 1.0) for label in self.labels_of(example))

    def targets_of(self, example: Annotation) -> list[int]:
        """Refuses labels that the model cannot take, with their file and line."""
        return [self._id_of(label, example) for label in self.labels_of(example)]

    @staticmethod
    def _are_labelled(examples: Optional[list[Annotation]]) -> bool:
        return bool(examples) and all(example.labels is not None for example in examples or ())

    def one_label_loss(
        self,
        logits: Tensor,
        targets: list[int],
        class_weights: Optional[Tensor],
        shares: Optional[list[float]] = None,
    ) -> tuple[Tensor, float]:
        """What the steps minimise, and what `calibrate` reports for the calibrated logits."""
        return losses.one_label(logits, targets, self.label_smoothing, class_weights, shares)

    @staticmethod
    def _mean(loss: Tensor, weight: float) -> dict[str, Tensor]:
        return {"loss": loss / (weight or 1), "num_tokens": torch.tensor(weight)}

    def new_metrics(self) -> CountedMetrics:
        raise NotImplementedError

    @property
    def metrics(self) -> CountedMetrics:
        return self._metrics

    def get_metrics(self, reset: bool = False) -> Dict[str, float]:
        return self.metrics.get_metric(reset)
