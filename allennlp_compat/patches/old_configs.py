"""Configs and calls that were written for AllenNLP's earlier releases."""

import functools
import inspect
import logging
from types import ModuleType
from typing import TYPE_CHECKING

from allennlp_compat import old_keys
from allennlp_compat.patch import Original, around, patch

if TYPE_CHECKING:
    from allennlp.common import Params

logger = logging.getLogger(__name__)


def _update_config(module: ModuleType) -> None:
    @around(module, "create_kwargs")
    def create_kwargs(
        original: Original, /, constructor: Original, cls: type, params: "Params", **extras: object
    ) -> object:
        old = old_keys.old_keys_of(cls)
        if any(key in params for key in old):
            is_own = not constructor.__module__.startswith(("allennlp.", "allennlp_models."))
            # A project's `**kwargs` may read the key. What it passes on is checked in the end.
            if not (is_own and module.takes_kwargs(constructor)):
                taken = module.infer_params(cls, constructor)
                old_keys.update(params.params, old, params.history, taken)
        return original(constructor, cls, params, **extras)

    @around(module.FromParams, "from_params")
    def from_params(
        original: Original, cls: type, /, params: "Params", *args: object, **keys: object
    ) -> object:
        name = params.params.get("type") if isinstance(params, module.Params) else params
        if isinstance(name, str) and name not in getattr(cls, "_registry", {}).get(cls, (name,)):
            message = f"The {cls.__name__} type '{name}' no longer exists."
            if advice := old_keys.GONE_TYPES.get((cls.__name__, name)):
                raise module.ConfigurationError(f"{message} {advice}")
            if new_name := old_keys.RENAMED_TYPES.get((cls.__name__, name)):
                logger.warning(f"{message} Use '{new_name}'.")
                params = module.Params({}) if isinstance(params, str) else params
                params["type"] = new_name
        return original(cls, params, *args, **keys)


def _call_with_new_keys(
    target: str, original: Original, /, *args: object, **keys: object
) -> object:
    old, name = old_keys.OLD_KEYS[target], target.rpartition(".")[2]
    if "lazy" in old and args[1:] and isinstance(args[1], bool):
        # It was the first argument. In the place of `max_instances`, True would be one instance.
        args, keys = (args[0], None, *args[2:]), {**keys, "lazy": args[1]}
    # The trainer's constructor still reads this one itself.
    old_keys.update(keys, old, f"{name}.", taken=("run_sanity_checks",))
    return original(*args, **keys)


@patch(
    "allennlp.common.from_params",
    *sorted({target.rpartition(".")[0] for target in old_keys.OLD_KEYS}),
    reason="keys of AllenNLP 1.x to 2.8 are refused without their replacement, or silently ignored",
)
def renamed_keys(module: ModuleType) -> None:
    if module.__name__ == "allennlp.common.from_params":
        return _update_config(module)
    for target in old_keys.OLD_KEYS:
        home, _, name = target.rpartition(".")
        if home == module.__name__:
            owner = getattr(module, name)
            wrapper = functools.partial(_call_with_new_keys, target)
            functools.update_wrapper(wrapper, _call_with_new_keys)
            around(*((owner, "__init__") if inspect.isclass(owner) else (module, name)))(wrapper)
    if module.__name__ == "allennlp.commands.train":

        @around(module, "train_model")
        def train_model(
            original: Original, /, params: "Params", *args: object, **keys: object
        ) -> object:
            distributed = params.params.get("distributed") or {}
            old_keys.update(distributed, old_keys.DISTRIBUTED_KEYS, "distributed.")
            return original(params, *args, **keys)
