"""Scores of generated texts against their references, from sacrebleu and rouge-score."""

import importlib.util
import itertools
import statistics
from typing import Optional, Sequence

import regex
from allennlp.common.checks import ConfigurationError

from allennlp_finetune.registration import require, require_choice
from allennlp_finetune.writing_systems import UNSPACED, is_unspaced

#: Each score, and the library that it needs.
LIBRARIES = {"bleu": "sacrebleu", "chrf": "sacrebleu", "rouge_l": "rouge_score", "exact_match": ""}
# Those of sacrebleu's tokenizers that download nothing, and need no other package.
_BLEU_TOKENIZERS = ("13a", "intl", "zh", "char", "none")
_WORD = regex.compile(rf"(?V1)[{UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]+")
# The libraries give no credit for a right empty text, and chrF takes none for a wrong full one.
_NOTHING = "nothingtosay"


class _Words:
    """rouge-score's own tokenizer, but for any script. That one drops all except a-z and digits."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())


def _bleu_tokenizer_for(references: str) -> str:
    """BLEU counts words, and sacrebleu's usual tokenizer finds them by their spaces."""
    if not is_unspaced(references):
        return "13a"
    is_chinese = not regex.search(rf"(?V1)[[{UNSPACED}]--\p{{Han}}]", references)
    return "zh" if is_chinese else "char"


class TextScores:
    def __init__(self, names: Sequence[str], bleu_tokenizer: Optional[str]) -> None:
        is_list = isinstance(names, (list, tuple)) and len(names) > 0
        require(is_list, "metrics", names, 'a list of names, such as ["bleu", "rouge_l"]')
        for name in names:
            require_choice("metrics", name, LIBRARIES)
            if LIBRARIES[name] and importlib.util.find_spec(LIBRARIES[name]) is None:
                raise ConfigurationError(
                    f"'metrics' has '{name}', which needs {LIBRARIES[name]}. Install the extra "
                    "'generation' with: pip install sacrebleu rouge-score"
                )
        require_choice("bleu_tokenizer", bleu_tokenizer or "13a", _BLEU_TOKENIZERS)
        self.names, self.bleu_tokenizer = list(dict.fromkeys(names)), bleu_tokenizer

    def __call__(self, outputs: list[str], references: list[list[str]]) -> dict[str, float]:
        """Each output has one reference or several."""
        outputs = [text or _NOTHING * ("" in own) for text, own in zip(outputs, references)]
        references = [[text or _NOTHING for text in own] for own in references]
        return {name: self._score(name, outputs, references) for name in self.names}

    def _score(self, name: str, outputs: list[str], references: list[list[str]]) -> float:
        pairs = zip(outputs, references)
        if name == "exact_match":
            return statistics.fmean(output in own for output, own in pairs)
        if name == "rouge_l":
            from rouge_score.rouge_scorer import RougeScorer

            best = RougeScorer(["rougeL"], tokenizer=_Words()).score_multi
            return statistics.fmean(best(own, output)["rougeL"].fmeasure for output, own in pairs)
        from sacrebleu.metrics import BLEU, CHRF

        tokenizer = self.bleu_tokenizer or _bleu_tokenizer_for(
            "".join(own[0] for own in references if own[0] != _NOTHING)
        )
        # Without `force`, it warns at each validation of outputs that end in " ."
        metric = BLEU(tokenize=tokenizer, force=True) if name == "bleu" else CHRF()
        # sacrebleu takes a list for each n-th reference, with None where a prompt has fewer.
        return metric.corpus_score(outputs, list(itertools.zip_longest(*references))).score
