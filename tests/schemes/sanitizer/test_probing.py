"""Searches from nothing find a planted patch, and candidates stay within their bounds."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import parties_of, sample
from torch import nn

from fedseal.randomness import seeded
from fedseal.schemes.sanitizer import targets
from fedseal.schemes.sanitizer.candidates import rectangles
from fedseal.schemes.sanitizer.pool import TriggerPool
from fedseal.schemes.sanitizer.probing import restart_from_patches, strongest_backdoor
from fedseal.schemes.sanitizer.recovery import Search
from fedseal.schemes.sanitizer.server_model import ServerModel


class CornerBackdoor(nn.Module):
    """Answers 0, or 7 if it has the backdoor and the top left corner is lit."""

    def __init__(self, strength):
        super().__init__()
        self.strength, self.bias = strength, nn.Parameter(torch.eye(10)[0] * 5)

    def forward(self, images):
        lit = images[:, 0, :4, :4].mean((1, 2))
        return self.bias + torch.outer(self.strength * lit, torch.eye(10)[7])


@pytest.fixture(scope="module")
def server():
    setup = parties_of({"scheme.name": "backdoor", "model.name": "mlp"}).setup
    return ServerModel(setup.model, setup.layout, setup.defence, seed=0)


def test_a_restart_lands_on_the_trigger(server):
    search = Search.start(10, server.shape, 1.0)
    with seeded(0):
        for _ in range(3):
            restart_from_patches(search, CornerBackdoor(12), server)
    mask = search.trigger(7).mask
    assert mask[:, :5, :5].sum() > 0.6 * mask.sum()


def test_the_fresh_search_finds_a_backdoor_only_where_there_is_one(server):
    with seeded(0):
        found, none = (strongest_backdoor(CornerBackdoor(s), server) for s in (12, 0))
    assert found.is_strong and found.success == 1 and found.trigger.target == 7
    assert none.success == 0 and not none.is_strong


@settings(max_examples=15)
@given(st.sampled_from([1, 3]), st.integers(1, 12), st.integers(1, 12), st.integers(1, 40))
def test_the_pool_gives_valid_images_of_any_shape(channels, height, width, count):
    shape = channels, height, width
    with seeded(0):
        assert rectangles(20, shape, (0.02, 0.12), 3).flatten(1).any(1).all()
        pool, images = TriggerPool(shape, [], torch.device("cpu")), torch.rand(count, *shape)
        for _ in range(3):
            stamped, which = pool.stamp(images)
            stamped.sum().backward()
            pool.advance()
    assert stamped.shape == images[which].shape and 0 <= stamped.min() <= stamped.max() <= 1


def test_the_pool_climbs_the_loss():
    with seeded(0):
        pool, means = TriggerPool((1, 28, 28), [], torch.device("cpu")), []
        for _ in range(3):
            brightness = pool.stamp(sample()[0][:1])[0].mean()
            brightness.backward()
            pool.advance()
            means.append(brightness.item())
    assert means[2] > means[0] + 0.02


def search_with(pixels, excess, uploads):
    """Its candidate for class 4 has a mask of `pixels`, and gains `excess` in each upload."""
    search = Search.start(10, (1, 28, 28), 1.0)
    search.free[4, 0] = torch.where(torch.arange(784) < pixels, 20.0, -20.0).view(28, 28)
    search.gain[4] = search.excess[4] = excess * uploads
    search.rounds = uploads
    return search


@pytest.mark.parametrize(
    ("pixels", "has_batch_norm", "bar"),
    [
        (1, False, 1.0),
        (10, False, 1.9),
        (40, False, 4.9),
        (200, False, 6.5),
        (1, True, 2.1),
        (10, True, 3.0),
        (40, True, 6.0),
        (200, True, 6.5),
    ],
)
def test_a_report_needs_more_for_a_larger_mask_and_with_batch_norm(pixels, has_batch_norm, bar):
    assert targets.by_gain(search_with(pixels, bar + 0.05, 8), has_batch_norm).is_reported
    assert not targets.by_gain(search_with(pixels, bar - 0.05, 8), has_batch_norm).is_reported


def test_a_report_needs_three_uploads():
    assert targets.by_gain(search_with(10, 9, uploads=3)).is_reported
    assert not targets.by_gain(search_with(10, 9, uploads=2)).is_reported


@pytest.mark.parametrize(("factor", "is_reported"), [(1.9, True), (2.1, False)])
def test_most_of_the_gain_must_need_the_trigger(factor, is_reported):
    search = search_with(10, 2.5, 8)
    search.gain[4] *= factor  # the rest shows on unstamped images too
    assert targets.by_gain(search).is_reported == is_reported
