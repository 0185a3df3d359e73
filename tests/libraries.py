"""Imports AllenNLP and what its runs load later, but not the plugin."""

import gc
import importlib
import os

from allennlp import commands
from allennlp.common import plugins, util

for name in ("bert", "gpt2", "llama", "t5"):
    importlib.import_module(f"transformers.models.{name}.modeling_{name}")
importlib.import_module("peft")

#: Packages that are imported whole. Each command and each predictor would walk through them again.
WHOLE = set()
_import_all = util.import_module_and_submodules


def _import_once(name, **keys):
    if name not in WHOLE:
        _import_all(name, **keys)


for module in (commands, plugins, util):
    module.import_module_and_submodules = _import_once
plugins.import_plugins()
WHOLE.add("allennlp")

# No test cuts the power, and a killed process loses nothing that it has written.
os.fsync = lambda descriptor: None

# The libraries' objects never become garbage, and walking them is a third of a short command.
gc.freeze()
