from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.runs import ROOT


def required(package, name, **machine):
    found = map(Requirement, metadata.requires(package))
    found = (one for one in found if one.name.replace("_", "-") == name)
    return [
        one.specifier
        for one in found
        if not one.marker or one.marker.evaluate({"extra": "", **machine})
    ]


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
def test_jsonnet_is_required_everywhere(platform):
    assert len(required("allennlp_finetune", "jsonnet", sys_platform=platform)) == 1


@pytest.mark.parametrize(
    "name, classic, older", [("torch", "1.12.1", "1.11.0"), ("transformers", "4.20.1", "4.19.4")]
)
def test_the_lower_bounds_are_those_of_the_classic_stack(name, classic, older):
    (versions,) = required("allennlp_finetune", name)
    assert classic in versions and older not in versions


def test_the_install_page_starts_with_the_downgrade_for_as_long_as_there_is_one():
    (versions,) = required("cached-path", "huggingface-hub")
    first_lines = (ROOT / "docs/install.md").read_text().partition("\n|")[0]
    assert ("pip install --upgrade transformers huggingface_hub" in first_lines) == (
        "2.8.0" not in versions
    )
