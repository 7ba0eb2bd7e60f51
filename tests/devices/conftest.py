import os

import pytest
import torch

REAL_DEVICE = os.environ.get("FEDSEAL_TEST_DEVICE")
CASES = [REAL_DEVICE, f"{REAL_DEVICE} by default"] if REAL_DEVICE else ["MPS", "CUDA by default"]


@pytest.fixture(scope="session")
def stand_in():
    from devices.stand_in import StandIn

    return StandIn()


@pytest.fixture(params=CASES)
def device(request):
    """With "by default" it is also PyTorch's default device, so that the test's data is on it."""
    name, _, is_default = request.param.partition(" ")
    if REAL_DEVICE:
        device = torch.zeros(1, device=name).device
    else:
        device = request.getfixturevalue("stand_in").imitate(name)
    torch.backends.fp32_precision = "ieee"  # as transformers sets it
    torch.set_default_device(device if is_default else None)
    yield device
    torch.set_default_device(None)
