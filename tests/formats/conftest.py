import pytest
import torch
from suspects.conftest import challenged, mark_in

__all__ = ["challenged", "mark_in"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
