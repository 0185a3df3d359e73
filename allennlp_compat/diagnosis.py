"""Describes an error of an old project: what it is, the project's line, and the fix."""

import inspect
import itertools
import re
import traceback
from types import FrameType
from typing import NamedTuple, Optional, Sequence

from allennlp.training.callbacks.confidence_checks import ConfidenceCheckError

from allennlp_compat.project_code import is_projects, module_of, place_in_class

_CALL_A_BLOCK = (
    "The blocks of transformers have other arguments now, and most return a tensor in place of a "
    "tuple. Follow today's signature, pass all but the first argument by name, and make the mask "
    "with the model's `get_extended_attention_mask`."
)
#: A pattern in an error, and the fix, for errors that do not give their own.
_FIXES = {
    r"No module named 'allennlp_models": "pip install --no-deps allennlp-models==2.10.1",
    r"No module named '(allennlp|torch|transformers|numpy)\.": (
        r"\1 has no such module now. Look for it in its release notes."
    ),
    r"No module named '(\w+)": (
        r"pip install the package that has \1 (with --no-deps if it requires allennlp), "
        "or put it on PYTHONPATH."
    ),
    r"cannot import name '(\w+)' from '(\w+)": (
        r"\2 has no \1 now. Remove the import, or look for it in the release notes."
    ),
    r"undefined external variable: (\w+)": r"Set the environment variable \1.",
    r"^SystemExit": "Put the script's work under `if __name__ == '__main__'`, or move it out.",
    r"not in acceptable choices": "Correct the type, or name its package with --include-package.",
    r"Extra parameters passed": "Correct or remove those keys.",
    r'key "(\w+)" is required': r"Add '\1'.",
    r"only supports boolean masks|condition to be a boolean": "Make the mask with .bool().",
    r"Can't find model '(\w+)'": r"python -m spacy download \1",
    r"file .* not found|No such file": "Correct the path. A relative one starts in this folder.",
    r"(0-dimensional|length-1|size-1) arrays can be converted to Python scalars"
    r"|ndim > 0 to a scalar|number is required, not numpy\.ndarray|has no attribute 'asscalar'": (
        "NumPy no longer takes an array of one element for a number. Call .item() on the array."
    ),
    r"before Module.__init__\(\) call": "Begin the constructor with `super().__init__(...)`.",
    r"(Layer|Block|LayerGroup)\.forward\(\) (takes|got|missing)": _CALL_A_BLOCK,
}
_CONSTRUCTOR = r"def __init__\("


class Finding(NamedTuple):
    what: str
    place: Optional[str]
    fix: Optional[str]

    def __str__(self) -> str:
        lines = (self.what, self.place and f"At {self.place}", self.fix and f"Fix: {self.fix}")
        return "\n".join(filter(None, lines))


def _headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"


def _sets(kind: type, name: str) -> bool:
    constructor = inspect.unwrap(vars(kind).get("__init__", len))
    try:
        return bool(re.search(rf"self\.{name}\s*[:=](?!=)", inspect.getsource(constructor)))
    except (OSError, TypeError):
        return False


def _skipped_constructor(error: BaseException, frames: Sequence[FrameType]) -> Optional[Finding]:
    """A parent's method may read an attribute that its constructor did not set in older days."""
    match = re.match(r"AttributeError: '(\w+)' object has no attribute '(\w+)'", _headline(error))
    if match is None:
        return None
    kinds = (type(frame.f_locals.get("self")) for frame in frames)
    kind, name = next((one for one in kinds if one.__name__ == match[1]), object), match[2]
    parent = next((one for one in kind.__mro__ if _sets(one, name)), kind)
    place = place_in_class(kind, _CONSTRUCTOR)
    if parent is kind or place is None:
        return None
    argument = inspect.signature(vars(parent)["__init__"]).parameters.get(name.lstrip("_"))
    if argument is not None and isinstance(argument.default, (bool, int, float, type(None))):
        setting = f"`self.{name} = {argument.default}`"
    else:
        setting = f"`self.{name}` as that does"
    fix = f"{parent.__name__}.__init__ sets it. Call that, or set {setting} in this constructor."
    return Finding(_headline(error), place, fix)


def _failed_confidence_check(
    error: BaseException, frames: Sequence[FrameType]
) -> Optional[Finding]:
    """It is raised after the step, so the line is the one that gives the model those layers."""
    verification = getattr(frames[0].f_locals.get("self"), "_verification", None)
    if not isinstance(error, ConfidenceCheckError) or verification is None:
        return None
    biased, norm = verification.detected_pairs[0]
    owner, place = verification.model, None
    for name in biased.split("."):
        place = place_in_class(type(owner), rf"self\.{name}\s*[:=](?!=)") or place
        owner = getattr(owner, name)
    return Finding(
        f"ConfidenceCheckError: '{biased}' has a bias, and the norm '{norm}' follows it.",
        place,
        "Set 'run_confidence_checks': false in the trainer, and list no such callback. The check "
        "refuses sound pretrained models too.",
    )


def _is_in_a_called_block(frames: Sequence[FrameType]) -> bool:
    """Whether the project entered transformers at a block, and not at a whole model."""
    below = list(itertools.takewhile(lambda frame: not is_projects(frame), frames))
    entered = [frame for frame in below if module_of(frame).startswith("transformers.models.")]
    if not entered or len(below) == len(frames):
        return False
    return type(entered[-1].f_locals.get("self")).__name__.endswith(("Layer", "Block", "Group"))


def describe(error: BaseException) -> str:
    while error.__cause__ is not None and "Failed to construct argument" in str(error):
        error = error.__cause__
    steps = list(traceback.walk_tb(error.__traceback__))[::-1]
    frames = [frame for frame, _ in steps]
    if known := _skipped_constructor(error, frames) or _failed_confidence_check(error, frames):
        return str(known)
    places = (f"{frame.f_code.co_filename}:{line}" for frame, line in steps if is_projects(frame))
    # NumPy gives its reason as the cause, when an array is assigned to an element.
    texts = [_headline(one) for one in (error, error.__cause__) if one is not None]
    matches = ((re.search(one, text), fix) for text in texts for one, fix in _FIXES.items())
    fixes = (match.expand(fix) for match, fix in matches if match)
    fix = next(fixes, _CALL_A_BLOCK if _is_in_a_called_block(frames) else None)
    return str(Finding(texts[0], next(places, None), fix))
