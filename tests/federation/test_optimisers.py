"""A client's optimiser against PyTorch's classes."""

import pytest
import torch
from support import assert_close
from torch import nn

from fedseal.federation.optimisers import LocalOptimiser, Optimisation
from fedseal.models.copying import copy_model


@pytest.mark.parametrize("uses", [1, 2])
@pytest.mark.parametrize(
    "changes",
    [{"momentum": 0}, {"momentum": 0.9}, {"proximal": 0.5}, {"optimizer": "adamw", "lr": 1e-5}],
)
def test_it_steps_as_pytorchs_optimisers_do(changes, uses):
    torch.manual_seed(0)
    own = Optimisation(**{"lr": 0.1, "weight_decay": 0.1} | changes)
    plain, rows = nn.Sequential(*[nn.Linear(384, 384), nn.Tanh()] * uses), torch.randn(3, 5, 384)
    fast, start = copy_model(plain), [p.detach().clone() for p in plain.parameters()]
    ours = LocalOptimiser(list(fast.parameters()), list(fast.parameters()), own, fused=True)
    theirs = torch.optim.SGD(plain.parameters(), own.lr, own.momentum, weight_decay=0.1)
    if own.optimizer == "adamw":
        theirs = torch.optim.AdamW(plain.parameters(), own.lr, weight_decay=0.1)
    for batch in rows:
        ours.step(fast(batch).square().mean())
        theirs.zero_grad()
        distance = sum((p - first).square().sum() for p, first in zip(plain.parameters(), start))
        (plain(batch).square().mean() + own.proximal / 2 * distance).backward()
        theirs.step()
    assert_close(fast.state_dict(), plain.state_dict(), 2e-6)
    assert (plain[0].weight - start[0]).abs().max() > 2e-5
