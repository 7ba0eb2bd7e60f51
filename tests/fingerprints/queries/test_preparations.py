"""A leaker is named although its server prepares images before the model sees them."""

import copy

import pytest
import torch
from torch import nn

import fedseal

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


@pytest.mark.parametrize(
    ("prepare", "brightest"),
    [
        (lambda images: images.flip(1), 1),
        (lambda images: (images - MEAN) / STD, 1),
        (lambda images: (images.flip(1) / 255 - MEAN) / STD, 255),
    ],
    ids=["BGR", "normalised", "bytes in BGR, normalised"],
)
@pytest.mark.parametrize("seed", range(3))
def test_the_servers_preparation_is_found(tmp_path, prepare, brightest, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(108, 48), nn.ReLU(), nn.Linear(48, 8))
    keeper, leaked = fedseal.Fingerprinter(tmp_path, secret=bytes(32)), copy.deepcopy(model)
    copies = {name: keeper.issue(model.state_dict(), to=name) for name in ("north", "south")}
    leaked.load_state_dict(copies["south"])
    given = {"model": model, "examples": brightest * torch.rand(2, 3, 6, 6), "queries": 64}

    def traced(served):
        return fedseal.trace(lambda images: served(prepare(images)), tmp_path, **given).recipients

    assert traced(leaked) == ("south",) and traced(model) == ()
