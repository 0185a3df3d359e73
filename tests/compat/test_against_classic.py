import json
import shutil
from pathlib import Path

import pytest

from tests.compat import classic_runs

EXPECTED = json.loads((classic_runs.FOLDER / "expected.json").read_text())


def bring(family):
    shutil.copytree(classic_runs.FOLDER / family, family)
    return Path(shutil.copy(classic_runs.FOLDER / f"{family}.tar.gz", "."))


@pytest.mark.parametrize("family", classic_runs.FAMILIES)
def test_an_old_archive_gives_its_old_tokens_and_logits(family):
    for found, expected in zip(
        classic_runs.predictions(bring(family)), EXPECTED["predictions"][family]
    ):
        assert found["token_ids"] == expected["token_ids"]
        assert found["logits"] == pytest.approx(expected["logits"], abs=1e-4)


@pytest.mark.parametrize("name", classic_runs.TRAININGS)
def test_twenty_steps_give_the_old_losses(name):
    bring("bert")
    losses = classic_runs.twenty_losses(classic_runs.TRAININGS[name])
    assert len(losses) == 20
    assert losses == pytest.approx(EXPECTED["losses"][name], abs=1e-4)
