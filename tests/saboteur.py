"""Callbacks for tests that need the real command to stop, or to show its workers' weights.

The environment says what to do, because --recover demands an unchanged config.
"""

import multiprocessing
import os
import signal

import torch
from allennlp.training.callbacks import TrainerCallback

from allennlp_finetune.base import workers
from allennlp_finetune.tasks.preference.references import References


@TrainerCallback.register("saboteur")
class Saboteur(TrainerCallback):
    """SABOTAGE="SIGKILL 5" sends that signal in step 5. A third word may be "parent" or "group".

    "error 5" raises one, on the first worker alone. "reference 0" is a SIGKILL while the starting
    model scores pairs.
    """

    def __init__(self, serialization_dir: str):  # AllenNLP builds it by its annotations
        super().__init__(serialization_dir)
        if os.environ.get("SABOTAGE") == "reference 0":
            compute = References.compute

            def killed(*args):
                compute(*args)
                os.kill(os.getpid(), signal.SIGKILL)

            References.compute = killed

    def on_batch(self, trainer, *args, is_training, **kwargs):
        name, step, *target = os.environ.get("SABOTAGE", "none 0").split()
        if is_training and trainer._total_batches_completed == int(step) and workers.rank() == 0:
            if name == "error":
                raise OSError("sabotaged")
            # A test that signals the group has given its command a session of its own.
            parent = multiprocessing.parent_process() or multiprocessing.current_process()
            targets = {"": os.getpid(), "parent": parent.pid, "group": -os.getpid()}
            os.kill(targets["".join(target)], getattr(signal, name))

    def on_epoch(self, trainer, metrics, epoch, **kwargs):
        name = f"worker{workers.rank()}_epoch{epoch}.th"
        torch.save(trainer.model.state_dict(), os.path.join(self.serialization_dir, name))
