"""Relearning's steps tell the inputs that clean images give from those that they never do."""

import torch
from torch import nn

from fedseal.schemes.sanitizer.preconditioning import PreconditionedSteps

USED = 2


def layer_and_steps():
    layer, batches = nn.Linear(40, 3), torch.randn(8, 64, 40) * (torch.arange(40) < USED)
    return layer, PreconditionedSteps(layer, [layer.weight], batches, restores=True)


def test_shrinking_spares_the_weights_that_clean_images_use():
    layer, steps = layer_and_steps()
    before = layer.weight.detach().clone()
    steps.shrink_unused(1.0)
    assert torch.allclose(layer.weight[:, :USED], before[:, :USED], atol=1e-3)
    assert layer.weight[:, USED:].abs().max() < 1e-6


def test_restoring_undoes_only_the_change_that_clean_images_meet():
    layer, steps = layer_and_steps()
    before = layer.weight.detach().clone()
    steps.move([torch.ones_like(before)], 1.0)
    steps.restore_used(1.0)
    change = layer.weight - before
    assert change[:, :USED].abs().max() < 0.1 and change[:, USED:].min() > 0.999
