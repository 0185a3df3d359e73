"""The `transformer_lm` predictor: generation, scoring and mask filling."""

import logging
from typing import Any, List, Optional

import torch
from allennlp.common.util import JsonDict
from allennlp.data import DatasetReader, Instance
from allennlp.models import Model
from allennlp.predictors import Predictor

from allennlp_finetune.inference.generation import GenerationOptions, generate
from allennlp_finetune.inference.scoring import fill_masks, score
from allennlp_finetune.registration import register, require, suggestion

logger = logging.getLogger(__name__)


def _wants_generation(request: JsonDict) -> bool:
    value = request.get("generate", False)
    require(isinstance(value, bool), "generate", value, "true or false")
    return value


@register(Predictor, "transformer_lm")
class TransformerLanguageModelPredictor(Predictor):
    """A record without its answer generates, one with it is scored, and masks are filled in.

    The constructor's options are defaults, and each input may set them for itself.
    """

    def __init__(
        self,
        model: Model,
        dataset_reader: DatasetReader,
        frozen: bool = True,
        max_new_tokens: Optional[int] = None,
        temperature: Optional[float] = None,
        top_k: Optional[int] = None,
        top_p: Optional[float] = None,
        repetition_penalty: Optional[float] = None,
        seed: Optional[int] = None,
        num_beams: Optional[int] = None,
    ) -> None:
        super().__init__(model, dataset_reader, frozen)
        self._keys_seen = {"text", "prompt", "completion", "messages", "tools", "generate"}
        self._defaults = GenerationOptions(
            max_new_tokens, temperature, top_k, top_p, repetition_penalty, seed, num_beams
        )

    def predict(self, text: Optional[str] = None, **inputs: Any) -> JsonDict:
        return self.predict_json(inputs if text is None else {"text": text, **inputs})

    def predict_json(self, inputs: JsonDict) -> JsonDict:
        return self.predict_batch_json([inputs])[0]

    def predict_batch_json(self, inputs: List[JsonDict]) -> List[JsonDict]:
        results: dict[int, JsonDict] = {}
        prompts: dict[tuple[GenerationOptions, tuple[int, ...]], dict[int, list[int]]] = {}
        with torch.no_grad():
            for index, request in enumerate(inputs):
                options = self._options(request)
                record = self._dataset_reader.request_fields(request)
                kind = self._dataset_reader.kind_of(record)
                question = kind.question(record)
                if question is None:
                    results[index] = self._read_text(record["text"], options)
                elif question != record and not _wants_generation(request):
                    results[index] = score(self._model, self._dataset_reader.instances_of(record))
                else:
                    ids = self._dataset_reader.prompt_ids(question)
                    prompts.setdefault((options, tuple(kind.end_ids())), {})[index] = ids
            for (options, end_ids), batch in prompts.items():
                generated = generate(self._model, list(batch.values()), options, list(end_ids))
                results.update(zip(batch, generated))
        return [results[index] for index in range(len(inputs))]

    def predict_instance(self, instance: Instance) -> JsonDict:
        with torch.no_grad():
            return score(self._model, [instance])

    def predict_batch_instance(self, instances: List[Instance]) -> List[JsonDict]:
        return [self.predict_instance(instance) for instance in instances]

    def _options(self, request: JsonDict) -> GenerationOptions:
        if not isinstance(request, dict):
            raise ValueError(f'An input must be an object such as {{"text": "..."}}: {request!r}')
        known = vars(self._defaults)
        # Other keys, such as an id, are left alone; one close to an option may be a slip.
        for key in request.keys() - known.keys() - self._keys_seen:
            self._keys_seen.add(key)
            if suggestion(key, known):
                logger.warning(f"The input's key '{key}' is no option.{suggestion(key, known)}")
        return GenerationOptions(**{key: request.get(key, value) for key, value in known.items()})

    def _read_text(self, text: str, options: GenerationOptions) -> JsonDict:
        if self._model.training_objective.has_blanks(text):
            return fill_masks(self._model, text, options.top_k or 5)
        return score(self._model, self._dataset_reader.instances_of({"text": text}))
