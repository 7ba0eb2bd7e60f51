"""The faster forms of layers give the outputs and gradients of PyTorch's own."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedseal.models.copying import copy_model
from fedseal.simulation.engines import cpu_layers, winograd


@pytest.mark.parametrize("seed", range(20))
def test_winograd_convolves(seed):
    torch.manual_seed(seed)
    spans = (2, 8), (2, 9), (7, 18), (7, 18), (0, 4), (0, 4)
    kernel, step, height, width, above, left = (int(torch.randint(*span, ())) for span in spans)
    shapes = (2, 3, height, width), (4, 3, kernel, kernel), (4,)
    arguments = [torch.randn(shape, requires_grad=True) for shape in shapes]
    found = winograd.convolve(*arguments, (above, left), min(step, 10 - kernel))
    wanted = F.conv2d(*arguments, padding=(above, left))
    gradient = torch.randn_like(wanted)
    results = ([out, *torch.autograd.grad(out, arguments, gradient)] for out in (found, wanted))
    for ours, theirs in zip(*results):
        assert ours.shape == theirs.shape and (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_winograd_is_for_wide_layers_only():
    assert winograd.best_step(10, 10, 10, (64, 64, 5, 5)) == 5
    assert winograd.best_step(10, 28, 28, (64, 3, 5, 5)) is None
    assert winograd.best_step(10, 28, 28, (64, 64, 11, 11)) is None


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Conv2d(64, 64, 5), nn.Tanh())

    def forward(self, positions):
        positions = positions.detach().requires_grad_()
        return torch.autograd.grad(self.energy(positions).sum(), positions, create_graph=True)[0]


def test_a_model_that_differentiates_itself_gets_its_second_derivatives(monkeypatch):
    monkeypatch.setattr(cpu_layers, "prefers_winograd", lambda: True)
    plain, positions = Forces(), torch.randn(10, 64, 14, 14)
    fast = copy_model(plain)
    cpu_layers.speed_up_layers(fast, positions, nullcontext)
    for model in (fast, plain):
        model(positions).square().sum().backward()
    assert torch.equal(fast.energy[0].weight.grad, plain.energy[0].weight.grad)
