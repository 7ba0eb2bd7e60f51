"""The faster forms of layers give the outputs and gradients of PyTorch's own."""

from contextlib import nullcontext

import pytest
import torch
from support import assert_close, sample
from torch import nn
from torch.nn import functional as F

from fedseal.federation.optimisers import LocalOptimiser, Optimisation
from fedseal.models.copying import copy_model
from fedseal.simulation.engines import cpu_layers, winograd
from fedseal.simulation.engines.early_pooling import Deferred, layers_before_pooling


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


class Block(nn.Module):
    def __init__(self, rest):
        super().__init__()
        self.conv, self.norm, self.rest = nn.Conv2d(1, 4, 4, 2), nn.BatchNorm2d(4), rest

    def forward(self, x):
        return self.rest(self, self.conv(x))


def reads_its_output(block, x):
    x = block.norm(x)
    return F.max_pool2d(x.relu(), 2) * x.detach().std() * x.size(1)


def adds_a_shortcut(block, x):
    x = block.norm(x).relu()
    return F.max_pool2d(x, 2) + F.avg_pool2d(x, 2)


BLOCKS = {
    "modules": (lambda b, x: nn.MaxPool2d(2)(nn.ReLU(inplace=True)(b.norm(x))), ["norm"]),
    "overlapping": (lambda b, x: F.max_pool2d(torch.relu(b.norm(x)), 3, 2, padding=1), ["norm"]),
    "pooling first": (lambda b, x: F.max_pool2d(b.norm(x), 2, ceil_mode=True).relu(), ["norm"]),
    "no norm": (lambda _, x: F.max_pool2d(F.relu(x), kernel_size=2), ["conv"]),
    "indices": (lambda b, x: F.max_pool2d(b.norm(x), 2, return_indices=True)[0], ["norm"]),
    "reads": (reads_its_output, ["norm"]),
    "shortcut": (adds_a_shortcut, []),
}


@pytest.mark.parametrize("lowest_scale", [0.5, -0.5])
@pytest.mark.parametrize(("rest", "deferred"), BLOCKS.values(), ids=BLOCKS)
def test_early_pooling(rest, deferred, lowest_scale):
    torch.manual_seed(0)
    plain, images = Block(rest).to(memory_format=torch.channels_last), torch.rand(5, 1, 28, 28)
    plain.norm.weight.data, plain.norm.bias.data = (
        torch.linspace(lowest_scale, 2, 4),
        torch.randn(4),
    )
    fast = copy_model(plain)
    assert layers_before_pooling(copy_model(plain), images) == deferred
    cpu_layers.speed_up_layers(fast, images, nullcontext)
    if deferred and lowest_scale > 0:
        trial = copy_model(fast)
        output = trial.conv(images)
        assert isinstance(output if deferred == ["conv"] else trial.norm(output), Deferred)
    for training in (True, False):
        results = []
        for model in (fast, plain):
            output = model.train(training)(images)
            output.square().mean().backward()
            gradients = {f"{name}'": p.grad for name, p in model.named_parameters()}
            results.append({"output": output, **gradients, **model.state_dict()})
        assert_close(*results)


def test_a_model_that_needs_a_real_tensor_keeps_its_layers():
    model = Block(lambda b, x: F.max_pool2d(y := b.norm(x), 2) / len(y))
    cpu_layers.speed_up_layers(
        model.to(memory_format=torch.channels_last), sample()[0][:2], nullcontext
    )
    assert model(sample()[0][:3]).shape == (3, 4, 6, 6)


@pytest.mark.parametrize("onednn", {False, torch.backends.mkldnn.is_available()})
@pytest.mark.parametrize("uses", [1, 2])
@pytest.mark.parametrize(
    "changes",
    [{"momentum": 0}, {"momentum": 0.9}, {"proximal": 0.5}, {"optimizer": "adamw", "lr": 1e-5}],
)
def test_wide_layers_step_as_pytorchs_optimisers_do(changes, uses, onednn, monkeypatch):
    monkeypatch.setattr(cpu_layers, "prefers_onednn", lambda: onednn)
    torch.manual_seed(0)
    own = Optimisation(**{"lr": 0.1, "weight_decay": 0.1} | changes)
    plain, rows = nn.Sequential(*[nn.Linear(384, 384), nn.Tanh()] * uses), torch.randn(3, 5, 384)
    fast, start = copy_model(plain), [p.detach().clone() for p in plain.parameters()]
    cpu_layers.speed_up_layers(fast, rows[0], nullcontext)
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


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(384, 384), nn.Tanh())

    def forward(self, positions):
        positions = positions.detach().requires_grad_()
        return torch.autograd.grad(self.energy(positions).sum(), positions, create_graph=True)[0]


def test_a_model_that_differentiates_itself_gets_its_second_derivatives():
    plain, positions = Forces(), torch.randn(4, 384)
    fast = copy_model(plain)
    cpu_layers.speed_up_layers(fast, positions, nullcontext)
    for model in (fast, plain):
        model(positions).square().sum().backward()
    assert torch.equal(fast.energy[0].weight.grad, plain.energy[0].weight.grad)
