"""Searches from nothing find a planted patch, and candidates stay within their bounds."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedseal.randomness import seeded
from fedseal.schemes.sanitizer import targets
from fedseal.schemes.sanitizer.candidates import rectangles
from fedseal.schemes.sanitizer.plain_squares import plain_squares
from fedseal.schemes.sanitizer.pool import TriggerPool
from fedseal.schemes.sanitizer.recovery import Search
from fedseal.schemes.sanitizer.restarts import restart_from_patches
from fedseal.schemes.sanitizer.searching import (
    FoundBackdoor,
    class_groups,
    strongest,
    thorough_search,
)
from fedseal.watermarks import triggers


class CornerBackdoor(nn.Module):
    """Answers 0, or 7 if it has the backdoor and the top left corner is lit."""

    def __init__(self, strength):
        super().__init__()
        self.strength, self.bias = strength, nn.Parameter(torch.eye(10)[0] * 5)

    def forward(self, images):
        lit = images[:, 0, :4, :4].mean((1, 2))
        return self.bias + torch.outer(self.strength * lit, torch.eye(10)[7])


def test_a_restart_lands_on_the_trigger(server):
    search = Search.start(10, server.shape, 1.0)
    with seeded(0):
        for _ in range(3):
            restart_from_patches(search, CornerBackdoor(12), server)
    mask = search.trigger(7).mask
    assert mask[:, :5, :5].sum() > 0.6 * mask.sum()


def test_the_fresh_search_finds_a_backdoor_only_where_there_is_one(server):
    with seeded(0):
        found, none = (strongest(thorough_search(CornerBackdoor(s), server)) for s in (12, 0))
    assert found.is_strong and found.success == 1 and found.trigger.target == 7
    assert none.success == 0 and not none.is_strong


def test_a_plain_square_is_found_beside_a_patch_only_if_it_works(server):
    mask = torch.zeros(1, 28, 28)
    mask[:, 1:5, 2:5] = 1
    found = [FoundBackdoor(triggers.Trigger(mask, torch.rand(1, 28, 28), 7), "patch", 1.0)]
    (square,) = plain_squares(CornerBackdoor(7), server, found)
    assert square.success == 1 and square.target == 7
    assert square.trigger.stamp(torch.zeros(1, 1, 28, 28))[..., :4, :4].all()
    assert not plain_squares(CornerBackdoor(0), server, found)


@given(st.integers(2, 200), st.data())
def test_every_class_is_searched_and_a_likely_target_by_itself(classes, data):
    likely = data.draw(st.sets(st.integers(0, classes - 1), max_size=10))
    groups = class_groups(classes, likely)
    assert groups.any(0).all() and groups.any(1).all() and len(groups) <= 15
    assert likely <= set(groups[groups.sum(1) == 1].nonzero()[:, 1].tolist())


def test_a_patch_counts_as_a_backdoor_sooner_than_a_warp():
    trigger = triggers.blend((1, 8, 8), 0, torch.default_generator)
    weak, patch, warp = (
        FoundBackdoor(trigger, *each) for each in [("patch", 0.4), ("patch", 0.6), ("warp", 0.7)]
    )
    assert strongest([weak, patch, warp]) is patch and patch.is_strong
    assert not weak.is_strong and not warp.is_strong


def test_a_warp_that_steers_most_images_is_taken_for_a_backdoor():
    trigger = triggers.warp((1, 8, 8), 0, torch.default_generator)
    warp, pattern = (FoundBackdoor(trigger, kind, 0.8) for kind in ("warp", "added pattern"))
    assert warp.is_likely and warp.is_strong and not pattern.is_likely and not pattern.is_strong


@settings(max_examples=15)
@given(st.sampled_from([1, 3]), st.integers(1, 12), st.integers(1, 12), st.integers(1, 40))
def test_the_pool_gives_valid_images_of_any_shape(channels, height, width, count):
    shape = channels, height, width
    with seeded(0):
        assert rectangles(20, shape, (0.02, 0.12), 3).flatten(1).any(1).all()
        random, images = torch.default_generator, torch.rand(count, *shape)
        kinds = triggers.blend, triggers.additive, triggers.warp
        pool = TriggerPool(shape, None)
        pool.add([FoundBackdoor(kind(shape, 1, random), "patch", 1.0) for kind in kinds], True)
        stamped = pool.stamp(images)
    assert stamped.images.shape == images[stamped.originals].shape
    assert 0 <= stamped.images.min() <= stamped.images.max() <= 1 + 1e-6


def test_the_pool_turns_to_the_triggers_that_still_work():
    shape, random = (1, 8, 8), torch.Generator().manual_seed(0)
    pool = TriggerPool(shape, None)
    pool.add([FoundBackdoor(triggers.blend(shape, t, random), "patch", 1.0) for t in (1, 2)])
    for _ in range(10):
        stamped = pool.stamp(torch.rand(32, *shape))
        pool.record((stamped.targets == 2).float())
    assert (stamped.targets == 2).sum() > 4 * (stamped.targets == 1).sum()


def search_with(pixels, excess, uploads, swing=0.0):
    """Its candidate for class 4 has a mask of `pixels`, and gains `excess` in each upload."""
    search = Search.start(10, (1, 28, 28), 1.0)
    search.free[4, 0] = torch.where(torch.arange(784) < pixels, 20.0, -20.0).view(28, 28)
    search.gain[4] = search.excess[4] = excess * uploads
    search.rounds, search.swing = uploads, swing
    return search


@pytest.mark.parametrize(
    ("pixels", "swing", "bar"),
    [(1, 0, 1.0), (10, 0.5, 1.9), (40, 0, 4.9), (200, 0, 6.5), (10, 2.5, 3.0), (200, 2, 6.5)],
)
def test_a_report_needs_more_for_a_larger_mask_and_where_log_odds_swing(pixels, swing, bar):
    assert targets.by_gain(search_with(pixels, bar + 0.05, 8, swing)).is_reported
    assert not targets.by_gain(search_with(pixels, bar - 0.05, 8, swing)).is_reported


def test_a_report_needs_three_uploads():
    assert targets.by_gain(search_with(10, 9, uploads=3)).is_reported
    assert not targets.by_gain(search_with(10, 9, uploads=2)).is_reported


@pytest.mark.parametrize(("factor", "is_reported"), [(1.9, True), (2.1, False)])
def test_most_of_the_gain_must_need_the_trigger(factor, is_reported):
    search = search_with(10, 2.5, 8)
    search.gain[4] *= factor  # the rest shows on unstamped images too
    assert targets.by_gain(search).is_reported == is_reported
