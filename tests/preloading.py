"""What every process of the tests does once, before its first run."""

import gc
import importlib
import json
from pathlib import Path

from allennlp.common import params, util

from tests import libraries

util.import_module_and_submodules("allennlp_finetune")
libraries.WHOLE.add("allennlp_finetune")
for name in (
    "peft.tuners.lora.bnb",
    "rouge_score.rouge_scorer",
    "sacrebleu",
    "torch.distributed.checkpoint.state_dict",
):
    importlib.import_module(name)

_evaluate_file = params.evaluate_file


def _plain_json_first(path, **options):
    """jsonnet needs 40 ms to start. For JSON it only sorts the keys and writes 1.0 as 1."""

    def number(text):
        return int(float(text)) if float(text).is_integer() else float(text)

    try:
        value = json.loads(Path(path).read_bytes(), parse_float=number)
        return json.dumps(value, sort_keys=True, allow_nan=False)
    except (OSError, ValueError):
        return _evaluate_file(path, **options)


params.evaluate_file = _plain_json_first

gc.freeze()
