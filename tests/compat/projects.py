"""Small old projects, as files of their own, and what the checker says of them."""

import itertools
import json
import textwrap
from pathlib import Path

from allennlp_compat import trial
from tests import runs

_NUMBERS = itertools.count()
_IMPORTS = """
import numpy as np
import torch
import transformers
from allennlp.data import Vocabulary
from allennlp.models import BasicClassifier, Model
from allennlp.modules.token_embedders import PretrainedTransformerEmbedder, TokenEmbedder
from allennlp.training.callbacks import TrainerCallback
from transformers.models.bert.modeling_bert import BertLayer
"""


class Project:
    """One module. Each has a new name, since Python remembers those that it has imported."""

    def __init__(self, source):
        self.name = f"project{next(_NUMBERS)}"
        self._source = _IMPORTS + textwrap.dedent(source)
        Path(f"{self.name}.py").write_text(self._source)

    def place(self):
        """Of the line that ends in `# here`."""
        lines = enumerate(self._source.splitlines(), 1)
        (number,) = (number for number, line in lines if line.endswith("# here"))
        return f"{self.name}.py:{number}\n"

    def config(self, changes, family="bert"):
        config = runs.classifier_config({"trainer": {"optimizer": "adam"}}, family)
        text = json.dumps(runs.changed(config, changes))
        return json.loads(text.replace("PROJECT", self.name))

    def check(self, capsys, changes, family="bert"):
        """The exit code and the report."""
        Path("config.json").write_text(json.dumps(self.config(changes, family)))
        return trial.report("config.json", [self.name], ""), capsys.readouterr().out
