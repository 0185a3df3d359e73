"""The `transformer_classifier` and `transformer_tagger` predictors."""

import json
import re
from typing import List, Optional

import torch
from allennlp.common.util import JsonDict, lazy_groups_of
from allennlp.data import Batch, DatasetReader, Instance
from allennlp.models import Model
from allennlp.nn.util import move_to_device
from allennlp.predictors import Predictor

from allennlp_finetune.data.labelled.word_rows import Tagged
from allennlp_finetune.modeling.tasks.example import STARTS
from allennlp_finetune.registration import register

_ROWS_AT_ONCE = 32
_STARTS_AN_OBJECT = re.compile(r"""(\[\s*)?\{\s*(["']|$)|\[$""")
_STARTS_A_LIST = re.compile(r'\[\s*["{\[]')
_NO_LINES_OF_TEXT = re.compile(r"(?i)\.(csv|tsv|parquet|arrow|conllu?)$")


class _TaskPredictor(Predictor):
    def __init__(self, model: Model, dataset_reader: DatasetReader, frozen: bool = True) -> None:
        super().__init__(model, dataset_reader.for_prediction(model.labels), frozen)

    def check_input_file(self, path: str) -> None:
        """Before `allennlp predict` gives each of the file's lines to `load_line`."""
        if _NO_LINES_OF_TEXT.search(str(path)):
            raise ValueError(
                f"Each line of {path} would be taken for a text, with all its columns. Add "
                "--use-dataset-reader, or if that is meant, rename the file to end in .txt."
            )

    def load_line(self, line: str) -> JsonDict:
        """A line is a JSON object, a JSON string, or else the text itself."""
        line = line.lstrip("\ufeff").strip()
        try:
            value = json.loads(line, parse_float=str)
        except (ValueError, RecursionError) as error:
            if _STARTS_AN_OBJECT.match(line):
                problem = f"The input {line[:80]!r} is not valid JSON ({error})."
                raise ValueError(f"{problem} Write each object on one line.") from None
            value = line
        if isinstance(value, list) and _STARTS_A_LIST.match(line):
            raise ValueError(
                f'The input {line[:80]!r} is a list. Write {{"text": ...}} on each line.'
            )
        return value if isinstance(value, dict) else {"text": value if line[0] == '"' else line}

    def predict(self, text: Optional[str] = None, **inputs: object) -> JsonDict:
        return self.predict_json(inputs if text is None else {"text": text, **inputs})

    def predict_json(self, inputs: JsonDict) -> JsonDict:
        return self.predict_batch_json([inputs])[0]

    def predict_instance(self, instance: Instance) -> JsonDict:
        return self.predict_batch_instance([instance])[0]

    def _outputs(self, instances: List[Instance], *names: str) -> List[JsonDict]:
        results: List[JsonDict] = []
        for group in lazy_groups_of(instances, _ROWS_AT_ONCE):
            tensors = Batch(group).as_tensor_dict()
            del tensors["examples"]  # a label is not scored here, and need not be known
            with torch.no_grad():
                outputs = self._model(**move_to_device(tensors, self.cuda_device))
            outputs = self._model.make_output_human_readable(outputs)
            columns = {name: outputs[name] for name in names if name in outputs}
            results += [dict(zip(columns, row)) for row in zip(*columns.values())]
        return results


@register(Predictor, "transformer_classifier")
class TransformerClassifierPredictor(_TaskPredictor):
    """Gives `label`, and `probs` by label."""

    def _json_to_instance(self, json_dict: JsonDict) -> Instance:
        return self._dataset_reader.instance_for(json_dict)

    def predict_batch_instance(self, instances: List[Instance]) -> List[JsonDict]:
        return self._outputs(instances, "label", "probs")


@register(Predictor, "transformer_tagger")
class TransformerTaggerPredictor(_TaskPredictor):
    """Gives `words`, their `tags`, and the `entities` that those mark in the text."""

    def predict_batch_json(self, inputs: List[JsonDict]) -> List[JsonDict]:
        learned = self._model.tagged_text
        requests = [self._dataset_reader.sentences_for(request, learned) for request in inputs]
        rows = [row for _, sentences in requests for _, own in sentences for row in own]
        tagged = iter(self._outputs(rows, "tags"))
        results = []
        for text, sentences in requests:
            result: JsonDict = {"words": [], "tags": [], "entities": []}
            for sentence, own in sentences:
                labels = [label for _ in own for label in next(tagged)["tags"]]
                roles = (
                    r for row in sentence.rows for r in row.pieces or [STARTS] * len(row.inputs)
                )
                of_words = [label for label, role in zip(labels, roles) if role == STARTS]
                result["words"] += [text[start:end] for start, end in sentence.words]
                result["tags"] += self._model.written(of_words)
                result["entities"] += self._entities(text, sentence, labels)
            results.append(result)
        return results

    def _entities(self, text: str, sentence: Tagged, labels: List[str]) -> List[JsonDict]:
        scheme, entities = self._model.scheme, []
        for span in scheme.spans(labels) if scheme.marks_spans else []:
            if filled := [(a, b) for a, b in sentence.pieces[span.start : span.stop] if a < b]:
                start, end = filled[0][0], filled[-1][1]
                found = {"type": span.type, "text": text[start:end], "start": start, "end": end}
                entities.append(found)
        return entities

    def predict_batch_instance(self, instances: List[Instance]) -> List[JsonDict]:
        examples = [instance["examples"].example for instance in instances]
        return self.predict_batch_json(
            [{"text": one.text} if one.text else {"tokens": list(one.inputs)} for one in examples]
        )
