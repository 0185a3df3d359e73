"""The `generation_metrics` callback, which scores what a language model writes."""

import functools
import itertools
import logging
from typing import Any, Optional

import torch
from allennlp.common import Tqdm
from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.data import DataLoader
from allennlp.models import Model
from allennlp.training import GradientDescentTrainer
from allennlp.training.callbacks import TrainerCallback

from allennlp_finetune.data.errors import data_error
from allennlp_finetune.data.questions import Question, answered, first_questions
from allennlp_finetune.data.reader import TransformerLanguageModelReader
from allennlp_finetune.data.splitting import parse_split
from allennlp_finetune.inference.generation import GenerationOptions, generate
from allennlp_finetune.inference.text_scores import LIBRARIES, TextScores, is_unspaced
from allennlp_finetune.modeling.model import TransformerLanguageModel
from allennlp_finetune.registration import CheckedKeys, register, require
from allennlp_finetune.training.attachment import AttachedCallback
from allennlp_finetune.training.loop.seeding import preserved_random_state
from allennlp_finetune.training.parallel import workers
from allennlp_finetune.training.recorder import RunRecorder

logger = logging.getLogger(__name__)

_LONGEST_SAMPLE = 2000
_SHAPES_THE_TEXT = (
    "min_length",
    "min_new_tokens",
    "num_beams",
    "length_penalty",
    "no_repeat_ngram_size",
)


def _language_model(model: Model) -> TransformerLanguageModel:
    if isinstance(model, TransformerLanguageModel) and model.training_objective.is_autoregressive:
        return model
    raise ConfigurationError(
        "'generation_metrics' needs a causal or seq2seq 'transformer_lm', and this model does not "
        "generate. Remove the callback."
    )


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_SAMPLE else f"{text[:_LONGEST_SAMPLE]}..."


@register(TrainerCallback, "generation_metrics")
class GenerationMetrics(CheckedKeys, AttachedCallback):
    """Its scores join the model's own metrics, so any trainer can judge a validation by them."""

    def __init__(
        self,
        serialization_dir: str,
        metrics: Any = tuple(LIBRARIES),
        max_records: int = 200,
        samples: int = 5,
        batch_size: int = 16,
        bleu_tokenizer: str = "13a",
        max_new_tokens: int = 64,
        num_beams: Optional[int] = None,
        temperature: float = 0.0,
        top_k: Optional[int] = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: Optional[int] = None,
    ) -> None:
        super().__init__(serialization_dir)
        require(max_records >= 1, "max_records", max_records, "at least 1")
        require(batch_size >= 1, "batch_size", batch_size, "at least 1")
        require(samples >= 0, "samples", samples, "at least 0")
        self._scores = TextScores(metrics, bleu_tokenizer)
        self.metric_names = self._scores.names
        self._max_records, self._samples, self._batch_size = max_records, samples, batch_size
        # Sampling is seeded, or a score would not be the weights' alone.
        seed = (seed or 0) if temperature else None
        self._options = GenerationOptions(
            max_new_tokens, temperature, top_k, top_p, repetition_penalty, seed, num_beams
        )

    def attach(self, trainer: GradientDescentTrainer) -> None:
        super().attach(trainer)
        model, loader = _language_model(trainer.model), trainer._validation_data_loader
        if loader is None:
            raise ConfigurationError("'generation_metrics' needs a 'validation_data_path'.")
        if sum(isinstance(one, GenerationMetrics) for one in trainer._callbacks) > 1:
            raise ConfigurationError("'callbacks' has 'generation_metrics' twice. Join them.")
        questions = self.read(model, loader)
        self._questions = list(questions.values())
        if parse_split(loader.data_path, 0.5)[1] and hasattr(trainer.data_loader, "reader"):
            trained = answered(trainer.data_loader.reader, trainer.data_loader.data_path)
            if shared := {key for key, *_ in trained if key in questions}:
                logger.warning(
                    f"{len(shared):,} of the {len(questions):,} prompts that are scored are also "
                    "trained on, with other answers, since the file is split by record. For "
                    "scores on new prompts, validate on a separate file."
                )

    def read(
        self, model: TransformerLanguageModel, loader: DataLoader, is_needed: bool = True
    ) -> dict[str, Question]:
        """The prompts to score in the loader's data. All of it is read, whatever its worker."""
        reader = getattr(loader, "reader", None)
        if not isinstance(reader, TransformerLanguageModelReader):
            raise ConfigurationError(
                "'generation_metrics' takes its prompts from the reader 'transformer_lm', under "
                "the default data loader. Use those for validation, or remove the callback."
            )
        path = loader.data_path
        reader.layout(path)  # it refuses a bad record, with its file and line
        found, has_more = first_questions(reader, path, self._max_records)
        limit = model.position_limit
        if limit is not None and not model.training_objective.has_encoder:
            count, found = len(found), {k: q for k, q in found.items() if len(q.prompt_ids) < limit}
            if count > len(found):
                logger.warning(
                    f"{path}: 'generation_metrics' leaves out {count - len(found):,} of {count:,} "
                    f"prompts, which fill all {limit:,} positions of the model."
                )
        if not found:
            problem = "'generation_metrics' needs prompts with completions, or chats that end in a "
            problem += "reply, and this has none"
            if is_needed:
                raise data_error(path, None, f"{problem}. Remove the callback.")
            logger.warning(f"{path}: {problem}, so it gives no scores.")
            return found
        references = [text for question in found.values() for text in question.references]
        logger.info(
            f"{path}: generation is scored on {'the first' if has_more else 'all'} {len(found):,} "
            f"prompts, with {len(references):,} references."
            + " For more, raise 'max_records'."
            * has_more
        )
        self._warn_of_low_scores(model, references)
        return found

    def _warn_of_low_scores(self, model: TransformerLanguageModel, references: list[str]) -> None:
        settings = getattr(model.transformer, "generation_config", model.transformer.config)
        own = {key: getattr(settings, key, None) for key in _SHAPES_THE_TEXT}
        chosen = self._options.for_transformers()
        if named := [
            f"{k}: {v}" for k, v in own.items() if v not in (None, 0, 1) and k not in chosen
        ]:
            logger.info(f"The checkpoint's generation_config.json sets {', '.join(named)}.")
        most = self._options.max_new_tokens
        lengths = sorted(map(len, model.tokenizer(references, verbose=False)["input_ids"]))
        if (count := sum(length > most for length in lengths)) > len(lengths) / 10:
            logger.warning(
                f"{count:,} of {len(lengths):,} references are longer than the {most} tokens that "
                f"'generation_metrics' lets the model write. Raise its 'max_new_tokens' towards "
                f"{lengths[-1]:,}."
            )
        by_words = "bleu" in self.metric_names and self._scores.bleu_tokenizer not in ("zh", "char")
        if by_words and is_unspaced("".join(references)):
            logger.warning(
                "BLEU counts words between spaces, which these references hardly have. Set "
                '\'bleu_tokenizer\' to "zh" or "char".'
            )

    def _outputs(self, model: TransformerLanguageModel, questions: list[Question]) -> list[str]:
        """The batches follow from the prompts alone, so any count of workers rounds alike."""
        order = sorted(enumerate(questions), key=lambda q: (q[1].end_ids, len(q[1].prompt_ids)))
        batches = []
        for _, alike in itertools.groupby(order, lambda q: q[1].end_ids):
            while batch := dict(itertools.islice(alike, self._batch_size)):
                batches.append(batch)
        # A sharded model runs only if all workers run it, and for as many tokens.
        own = batches if model.is_sharded else batches[workers.rank() :: workers.worker_count()]
        outputs: dict[int, str] = {}
        with workers.outside_process_group(), preserved_random_state(), torch.no_grad():
            for batch in Tqdm.tqdm(own, desc="generating", leave=False):
                prompts, (first, *_) = [one.prompt_ids for one in batch.values()], batch.values()
                write = functools.partial(generate, model, prompts, self._options, first.end_ids)
                results = model.with_weights(write)
                outputs.update(zip(batch, (one["completion"].strip() for one in results)))
        outputs = {index: text for part in workers.gather(outputs) for index, text in part.items()}
        return [outputs[index] for index in range(len(questions))]

    def _score(self, model: TransformerLanguageModel, questions: list[Question]) -> list[str]:
        outputs = self._outputs(model, questions)
        model.text_scores = self._scores(outputs, [one.references for one in questions])
        return outputs

    def evaluate(self, model: Model, loader: DataLoader) -> None:
        """Before a test, whose metrics then have the scores of this loader's data."""
        model = _language_model(model).eval()
        if questions := self.read(model, loader, is_needed=False):
            self._score(model, list(questions.values()))

    def on_batch(
        self, trainer: GradientDescentTrainer, *args: object, is_training: bool, **kwargs: object
    ) -> None:
        """At a validation's first batch, any trainer has set the mode and the averaged weights."""
        if is_training or trainer.model.text_scores:
            return
        outputs = self._score(trainer.model, self._questions)
        stride = max(1, len(outputs) // max(1, self._samples))
        samples: list[JsonDict] = [
            {
                "prompt": _shortened(question.text),
                "reference": _shortened(question.references[0]),
                "output": _shortened(output),
            }
            for question, output in list(zip(self._questions, outputs))[::stride][: self._samples]
        ]
        for callback in trainer._callbacks:
            if isinstance(callback, RunRecorder) and samples and trainer._primary:
                callback.write_samples(samples)
