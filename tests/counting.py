"""Notes each step that the `finetune` trainer really runs, whatever its config's callbacks.

A test asks for the fixture `steps_run`. A command needs `--include-package tests.counting` too.
"""

import os

from allennlp_compat.patch import around
from allennlp_finetune import FinetuneTrainer


@around(FinetuneTrainer, "rescale_gradients")
def _note_step(original, trainer):
    if "STEPS_FILE" in os.environ and trainer._primary:
        with open(os.environ["STEPS_FILE"], "a") as file:
            file.write(f"{trainer._total_batches_completed + 1}\n")
    return original(trainer)
