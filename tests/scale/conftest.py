import pytest
import torch


@pytest.fixture
def gpus():
    """Two simulated devices, with their counts."""
    from tests.scale.simulated import simulated_gpus

    with simulated_gpus() as devices:
        yield devices


@pytest.fixture
def gpu(request):
    """The machine's own, where it has one."""
    if not torch.cuda.is_available():
        request.getfixturevalue("gpus")
