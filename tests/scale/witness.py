"""A callback that says what its worker holds, and kills it where the environment says.

KILL="step 5" does so in that step. "shards", "training_state" or "model_state" in place of "step"
does so in the middle of writing that part of the step's checkpoint.
"""

import json
import os
import signal
from pathlib import Path

import torch
from allennlp.training.callbacks import TrainerCallback

from allennlp_finetune.shards import shard_of
from allennlp_finetune.training.parallel import workers


def _die(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)


@TrainerCallback.register("witness")
class Witness(TrainerCallback):
    def on_start(self, trainer, **kwargs):
        report = {
            "loads": not getattr(getattr(trainer.model, "_placement", None), "is_empty", False),
            "weights": sum(shard_of(weight).numel() for weight in trainer.model.parameters()),
        }
        Path(self.serialization_dir, f"worker{workers.rank()}.json").write_text(json.dumps(report))

    def on_batch(self, trainer, *args, is_training, **kwargs):
        place, step = os.environ.get("KILL", "step 0").split()
        if not is_training or trainer._total_batches_completed != int(step):
            return
        if place == "step":
            _die()
        save = torch.save

        def save_or_die(value, file, **options):
            name = getattr(getattr(file, "_file", None), "name", "shards")
            if place in str(name) and (place != "shards" or workers.rank()):
                file.write(b"half")
                _die()
            save(value, file, **options)

        torch.save = save_or_die
