"""The `split` dataset reader."""

import itertools
import logging
import re
from typing import Any, Iterator, Optional, Sequence

from allennlp.data import DatasetReader, Field, Instance
from allennlp.data.fields import ListField, TensorField, TextField, TransformerTextField

from allennlp_finetune.data.files import DataPath, path_key
from allennlp_finetune.data.repeats import (
    HeldOut,
    Inputs,
    Scored,
    Seen,
    inputs_of_texts,
    refuse_copies,
)
from allennlp_finetune.data.splitting import Repeats, checked_fraction, parse_split
from allennlp_finetune.defaults import Defaults
from allennlp_finetune.registration import CheckedKeys, register, require

logger = logging.getLogger(__name__)

_NAMES_AN_ANSWER = re.compile("label|target|tag|answer")


def _contents(field: Field) -> Iterator[str]:
    if isinstance(field, TextField):
        yield " ".join(str(token.text) for token in field.tokens)
    elif isinstance(field, TransformerTextField):
        yield str(list(map(int, field.input_ids)))
    elif isinstance(field, TensorField):
        yield str(field.tensor.tolist())
    elif isinstance(field, ListField):
        yield from itertools.chain.from_iterable(map(_contents, field.field_list))


def _inputs_of(instance: Instance) -> Optional[Inputs]:
    """Its texts and tensors, less those whose names say that they are to be predicted."""
    fields = (one for name, one in instance.fields.items() if not _NAMES_AN_ANSWER.search(name))
    texts = [text for field in fields for text in _contents(field)]
    return inputs_of_texts(texts) if texts else None


@register(DatasetReader, "split")
class SplitReader(CheckedKeys, DatasetReader):
    """Gives any other reader the `#train` and `#validation` paths."""

    def __init__(
        self,
        reader: DatasetReader,
        validation_fraction: Optional[float] = None,
        allow_overlap: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(
            not hasattr(reader, "validation_fraction"),
            "dataset_reader.reader",
            type(reader).__name__,
            "used without 'split': it has a 'validation_fraction' of its own",
        )
        # The split is by position in the whole file, so workers are given their shares after it.
        reader._set_distributed_info(None)
        reader.shard_iterable = iter
        self.reader = reader
        self.defaults, self.allow_overlap = Defaults.of(self.serialization_dir), allow_overlap
        self._validation_fraction = checked_fraction(validation_fraction)
        self.has_own_fraction = validation_fraction is not None
        self._scored_beside: dict[str, Sequence[Scored]] = {}
        self._has_reported = False

    def __getattr__(self, name: str) -> Any:
        # Predictors look for the tokenizer and indexers on the reader.
        if name.startswith("__") or name == "reader":
            raise AttributeError(name)
        return getattr(self.reader, name)

    def split_settings(self) -> dict[str, Any]:
        return {"validation_fraction": self._validation_fraction}

    def inputs_in(self, data_path: DataPath) -> Seen:
        return Seen(map(_inputs_of, self._side_of(data_path)))

    @property
    def has_training_data(self) -> bool:
        return bool(self._scored_beside)

    def train_on(self, data_path: DataPath, scored: Sequence[Scored]) -> None:
        """Read this path as training data from now on, which leaves the scored inputs out."""
        self._scored_beside[path_key(data_path)] = scored

    def _side_of(self, data_path: DataPath) -> Iterator[Instance]:
        path, split = parse_split(data_path, self._validation_fraction)
        instances = itertools.islice(self.reader._read(path), self.reader.max_instances)
        if split is None:
            yield from instances
            return
        repeats, joins = Repeats(), self.defaults.separates_repeats and not self.allow_overlap
        for place, instance in enumerate(instances):
            inputs = _inputs_of(instance) if joins else None
            if repeats.validates(inputs, split.validates(place)) == (split.side == "validation"):
                yield instance

    def _read(self, file_path: Any) -> Iterator[Instance]:
        scored = self._scored_beside.get(path_key(file_path), ())
        held_out, count = HeldOut(scored), 0
        for instance in self._side_of(file_path):
            if held_out and held_out.excludes(_inputs_of(instance)):
                count += 1
            else:
                yield instance
        refuse_copies(file_path, scored, held_out.shares())
        if count and not self._has_reported:
            self._has_reported = True
            logger.info(
                f"{file_path}: {count:,} instances are left out of training, since the validation "
                "or test data has the same input."
            )

    def text_to_instance(self, *inputs: Any, **named: Any) -> Instance:
        return self.reader.text_to_instance(*inputs, **named)

    def apply_token_indexers(self, instance: Instance) -> None:
        self.reader.apply_token_indexers(instance)
