"""Token-weighted metrics of a language model."""

import math
import sys

import torch
from allennlp.common.util import is_distributed
from allennlp.nn.util import distributed_device
from allennlp.training.metrics import Metric

from allennlp_finetune.modeling.loss import LossSums
from allennlp_finetune.transfer import Readout

_LARGEST_EXPONENT = math.floor(math.log(sys.float_info.max))


def perplexity(mean_nll: float) -> float:
    """exp(nll), kept finite so that it is still a number in a JSON file."""
    return math.exp(min(mean_nll, _LARGEST_EXPONENT))


class TokenMetrics(Metric):
    """Sums NLL, hits and targets. Workers are added up only on reset, when all of them ask."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._of_this_worker = [0.0, 0.0, 0.0]
        #: From batches that were scored outside the process group, the same on every worker.
        self._of_all_workers = [0.0, 0.0, 0.0]
        #: The sums of batches that are not yet in those, and whether each is this worker's own.
        self._unread: list[tuple[Readout, bool]] = []

    def __call__(self, sums: LossSums) -> None:
        self._unread.append((Readout([sums.nll, sums.correct, sums.scored]), is_distributed()))
        if sums.nll.device.type == "cpu":
            self._read()

    def _read(self) -> None:
        for readout, is_own in self._unread:
            totals = self._of_this_worker if is_own else self._of_all_workers
            totals[:] = [total + value for total, value in zip(totals, readout.read())]
        self._unread = []

    def get_metric(self, reset: bool = False) -> dict[str, float]:
        self._read()
        own = self._of_this_worker
        if reset and is_distributed():
            summed = torch.tensor(own, dtype=torch.float64, device=distributed_device())
            torch.distributed.all_reduce(summed)
            own = summed.tolist()
        nll, correct, tokens = (a + b for a, b in zip(own, self._of_all_workers))
        if reset:
            self.reset()
        mean_nll = nll / max(1, tokens)
        return {
            "perplexity": perplexity(mean_nll),
            "nll": mean_nll,
            "accuracy": correct / max(1, tokens),
            "tokens": int(tokens),
        }
