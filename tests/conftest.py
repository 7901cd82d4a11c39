import pytest
import torch

from sparseengine._backends import native


@pytest.fixture(params=["cpu", "shuffled"])
def device(request):
    """Where a test puts its tensors. "shuffled" is the CPU, with the executor acting as a GPU's."""
    native.host.set_shuffled(request.param == "shuffled")
    yield torch.device("cpu")
    native.host.set_shuffled(False)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
