"""A run that diverges names the cause. test_settings.py has the learning rate."""

import pytest
import torch
from support import run
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from fedseal import FedsealError


@pytest.mark.parametrize(
    ("inputs", "targets", "loss", "cause"),
    [
        (1e4, 1, F.mse_loss, "Inputs reach .* Standardise"),
        (1, 1e6, F.mse_loss, "Targets reach .* Standardise"),
        (1, 1, lambda outputs, _: (-1 - outputs.abs()).sqrt().mean(), "even before training"),
    ],
)
def test_the_rate_is_not_blamed_for_the_data_or_the_loss(tmp_path, inputs, targets, loss, cause):
    data = TensorDataset(inputs * torch.rand(40, 8), targets * torch.rand(40, 1))
    model = nn.Sequential(nn.Linear(8, 200), nn.Linear(200, 1))
    with pytest.raises(FedsealError, match=f"diverged.*{cause}") as raised:
        run(tmp_path, model=model, datasets=[data] * 4, test=data, loss=loss)
    assert "Lower" not in str(raised.value)
