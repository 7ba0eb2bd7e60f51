import pytest
import torch
from torch import nn

from fedseal.models.channels_last import fastest_form


@pytest.mark.parametrize(
    ("channels", "stride", "is_converted"), [(4, 2, False), (4, 1, True), (16, 2, True)]
)
def test_a_layer_on_which_onednn_corrupts_memory_keeps_its_layout(channels, stride, is_converted):
    layers = nn.Conv2d(3, channels, 3), nn.Conv2d(channels, 8, 1, stride), nn.Flatten()
    fast, _ = fastest_form(nn.Sequential(*layers), torch.rand(4, 3, 10, 10))
    assert fast[0].weight.is_contiguous(memory_format=torch.channels_last) == is_converted
