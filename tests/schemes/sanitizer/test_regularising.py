"""Relearning tells apart the inputs that clean images give, that triggers move, and the rest."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from fedseal.schemes.sanitizer.moments import LayerInputs
from fedseal.schemes.sanitizer.preconditioning import PreconditionedSteps
from fedseal.schemes.sanitizer.regularising import Regulariser

INPUTS, USED = 40, 2


def regularised(trigger=0.0):
    layer = nn.Linear(INPUTS, 3)
    batches = torch.randn(8, 64, INPUTS) * (torch.arange(INPUTS) < USED)
    regulariser = Regulariser(PreconditionedSteps(layer, [layer.weight], batches).layers)
    regulariser.measure_triggers(layer, zip(batches, batches + trigger))
    return layer.weight.detach(), regulariser


def test_shrinking_spares_the_weights_that_clean_images_use():
    weight, regulariser = regularised()
    before = weight.clone()
    regulariser.shrink_unused(1.0)
    assert torch.allclose(weight[:, :USED], before[:, :USED], atol=0.02)
    assert weight[:, USED:].abs().max() < 1e-6


def test_restoring_undoes_only_the_change_that_clean_images_meet():
    weight, regulariser = regularised()
    before = weight.clone()
    weight += 1
    regulariser.restore_used(1.0)
    change = weight - before
    assert change[:, :USED].abs().max() < 0.1 and change[:, USED:].min() > 0.999


@pytest.mark.parametrize("is_known", [True, False])
def test_restoring_brings_back_no_backdoor_whose_trigger_it_knows(is_known):
    """The trigger moves one input that clean images use too, and one that they do not."""
    trigger = 3 * torch.eye(INPUTS)[[0, -1]].sum(0)
    weight, regulariser = regularised(trigger * is_known)
    before = weight.clone()
    weight[:, :USED] += 1
    removal = (weight - before) @ trigger
    regulariser.restore_used(1.0)
    left = (weight - before) @ trigger / removal
    assert left.min() > 0.95 if is_known else left.max() < 0.1
    assert (weight - before)[:, :USED].abs().max() < 0.2


@given(
    size=st.tuples(st.integers(1, 6), st.integers(1, 6)),
    kernel=st.sampled_from([1, 3, 5]),
    stride=st.integers(1, 3),
    gap=st.integers(1, 3),
    padding=st.sampled_from([0, 1, 2, 3, "same", "valid"]),
)
def test_rows_times_the_part_in_use_are_the_convolution(size, kernel, stride, gap, padding):
    padded = min(size) + 2 * {"same": 99, "valid": 0}.get(padding, padding)
    assume(padded > gap * (kernel - 1) and (padding != "same" or stride == 1))
    layer = nn.Conv2d(2, 3, kernel, stride, padding, gap, bias=False)
    images = torch.randn(4, 2, *size)
    inputs = LayerInputs(layer, images)
    outputs = inputs.rows(images) @ inputs.part(layer.weight).flatten(1).T
    assert torch.allclose(outputs.mT, layer(images).flatten(2), atol=1e-5)


def test_weights_that_meet_only_padding_stay_as_they_were():
    """A network for large images has those when it is given small ones."""
    layer = nn.Conv2d(8, 3, 3, padding=1)
    model, batches = nn.Sequential(layer, nn.Flatten()), torch.randn(4, 16, 8, 1, 1)
    steps, before = PreconditionedSteps(model, [layer.weight], batches), layer.weight.clone()
    steps.move(steps.directions(model(batches[0]).square().mean()), 0.1)
    Regulariser(steps.layers).shrink_unused(1.0)
    changed = (layer.weight != before).any(0).any(0)
    assert changed.nonzero().tolist() == [[1, 1]]


def test_a_layer_that_limits_its_own_norm_is_still_trained():
    class Limited(nn.Linear):
        def forward(self, inputs):
            self.weight.data = self.weight.data.renorm(2, 0, 10)
            return super().forward(inputs)

    layer, batches = Limited(INPUTS, 3), torch.randn(4, 16, INPUTS)
    steps = PreconditionedSteps(layer, [layer.weight], batches)
    regulariser, answers = Regulariser(steps.layers), layer(batches[0])
    steps.move([torch.ones(3, INPUTS)], 0.1)
    assert not torch.allclose(moved := layer(batches[0]), answers)
    regulariser.shrink_unused(1.0)
    assert not torch.allclose(layer(batches[0]), moved)
