"""Erasing removes a backdoor with no training, and only the backdoor whose trigger it is given."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from patched import SHAPE, attack_success, backdoored, patch

from fedseal.models.architectures import MLP
from fedseal.schemes.sanitizer.erasing import erase
from fedseal.schemes.sanitizer.held_out import HeldOut
from fedseal.schemes.sanitizer.moments import Moments
from fedseal.schemes.sanitizer.preconditioning import PreconditionedSteps
from fedseal.watermarks.triggers import Trigger


def test_only_its_own_trigger_erases_a_backdoor(server):
    model, held_out, planted = backdoored(MLP(SHAPE, 10, 64), 300), HeldOut(server), patch()
    batches = (images for images, _ in held_out.rest.batches(32, 24))
    layers = PreconditionedSteps(model, list(model.parameters()), batches).layers
    accuracy = server.accuracy(model, server.defence)
    elsewhere = Trigger(planted.mask.flip(1, 2), planted.pattern.flip(1, 2), planted.target)
    erase([elsewhere], model, layers, held_out)
    assert attack_success(model) > 0.7
    erase([planted], model, layers, held_out)
    assert attack_success(model) < 0.1 and server.accuracy(model, server.defence) > accuracy - 0.05


@given(st.integers(2, 30), st.integers(0, 1000))
def test_the_directions_of_a_single_change_are_that_change(size, seed):
    random = torch.Generator().manual_seed(seed)
    change = 10 * torch.nn.functional.normalize(torch.randn(1, size, generator=random))
    clean, rival = Moments(), Moments()
    clean.observe(torch.randn(200, size, generator=random), 200)
    rival.observe(change, 1)
    (found,) = clean.directions_of(rival)
    assert len(found.ratios) == 1 and 30 < found.ratios[0] < 300
    assert torch.allclose(change @ found.coordinates.T @ found.columns.T, change, atol=1e-3)
