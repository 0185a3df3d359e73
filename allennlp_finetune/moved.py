"""Keeps the module paths of earlier releases importable. A config may name a class by its path."""

import importlib
import sys
from types import ModuleType

_PACKAGE = __name__.rpartition(".")[0]
#: Each old module, and the modules that hold its names now.
MOVED = {
    "data.decoding": ["data.formats.decoding"],
    "data.json_source": ["data.formats.json_values"],
    "data.sources": ["data.formats"],
    "data.table_source": ["data.formats.delimited", "data.formats.header", "data.formats.arrow"],
    "modeling.exporting": ["exporting.folder", "exporting.exportable"],
    "modeling.generation": ["inference.generation"],
    "modeling.predictor": ["inference.predictor"],
    "modeling.scoring": ["inference.scoring"],
    "training.checkpointer": ["training.loop.checkpointer"],
    "training.gradients": ["training.loop.gradients"],
    "training.host_hooks": ["host"],
    "training.inspection": ["reporting.plan_description"],
    "training.interrupts": ["training.loop.signals"],
    "training.metric_state": ["training.loop.metric_state"],
    "training.seeding": ["training.loop.seeding"],
    "training.weighting": ["training.loop.weighting"],
    "training.workers": [
        "training.parallel.workers",
        "training.parallel",
        "training.loop.schedules",
    ],
}


def _forward(old: str, homes: list[str]) -> None:
    module = sys.modules[f"{_PACKAGE}.{old}"] = ModuleType(f"{_PACKAGE}.{old}")
    for home in homes:
        names = vars(importlib.import_module(f"{_PACKAGE}.{home}"))
        vars(module).update({key: names[key] for key in names if not key.startswith("__")})
    parent, _, name = module.__name__.rpartition(".")
    setattr(importlib.import_module(parent), name, module)


for _old, _homes in MOVED.items():
    _forward(_old, _homes)
