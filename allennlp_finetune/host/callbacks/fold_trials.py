"""Finds out by cross-validation whether a run's steps beat the solved head."""

import functools
from typing import Callable, Collection, NamedTuple, Optional, Sequence

import torch
from allennlp.common import Tqdm
from allennlp.data import Instance, TensorDict
from torch import Tensor

from allennlp_finetune.tasks.labelled.head_rows import HeadRows
from allennlp_finetune.tasks.labelled.solving import Solution
from allennlp_finetune.training.loop import Loop

#: No further fold is tried once this many examples have been held out.
ENOUGH_ROWS = 200
_Inputs = Collection[tuple[str, ...]]


def _without(inputs: _Inputs, batch: TensorDict) -> Optional[TensorDict]:
    kept = [row for row, one in enumerate(batch["examples"]) if tuple(one.inputs) not in inputs]
    if not kept:
        return None
    return {
        name: values[kept] if isinstance(values, Tensor) else [values[row] for row in kept]
        for name, values in batch.items()
    }


class FoldTrials(NamedTuple):
    loop: Loop
    #: The run's steps.
    steps: int
    instances: Sequence[Instance]
    #: Sets the output layer as the steps would find it, from a weight and a bias.
    start_from: Callable[[Tensor, Tensor], None]
    logits_of: Callable[[Sequence[Instance]], HeadRows]

    def run(self, rows: HeadRows, solution: Solution) -> tuple[HeadRows, HeadRows]:
        """Logits for the same held-out rows, from the solved head and after the steps."""
        # A tagger's rows are pieces, and those of one example are in one fold.
        sizes = torch.stack([solution.folds, rows.owners]).unique(dim=1)[0].bincount()
        folds = (sizes.cumsum(0) - sizes < ENOUGH_ROWS).nonzero()[:, 0].tolist()
        solved, trained = [], []
        with Tqdm.tqdm(
            desc="cross-validating", total=len(folds) * self.steps, unit=" steps"
        ) as bar:
            for fold in folds:
                own, head = rows.at(solution.folds == fold), solution.heads[fold]
                solved.append(own._replace(values=torch.nn.functional.linear(own.values, *head)))
                inputs = {tuple(rows.examples[index].inputs) for index in own.owners.tolist()}
                held_out = [
                    one for one in self.instances if tuple(one["examples"].example.inputs) in inputs
                ]
                self.start_from(*head)
                select = functools.partial(_without, inputs)
                with self.loop.rehearsal(self.steps, select, bar.update):
                    trained.append(self.logits_of(held_out))
        return HeadRows.joined(solved), HeadRows.joined(trained)
