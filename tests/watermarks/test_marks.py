import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedseal import FedsealError, expansion
from fedseal.watermarks.placement import common_mark, private_mark, split_bits

SECRETS = st.binary(min_size=32, max_size=32)
LAYERS = {"first": (64, 100), "second": (32, 64)}


def random_weights(seed=0):
    random = torch.Generator().manual_seed(seed)
    return {name: 0.1 * torch.randn(shape, generator=random) for name, shape in LAYERS.items()}


def test_bits_are_split_by_size_with_the_rest_to_the_last():
    assert split_bits(100, [640, 8192, 128]) == [7, 91, 2]


@given(SECRETS, st.integers(1, 100))
def test_slices_never_overlap(secret, clients):
    slices = common_mark(secret, LAYERS, clients, None, 0.5).slices
    places = [(s.tensor, at) for one in slices for s in one.segments for at in s.index().tolist()]
    assert len(slices) == clients and len(places) == len(set(places))
    assert len({one.secret for one in slices}) == clients


@given(SECRETS, st.integers(20, 400), st.integers(0, 100))
def test_projection_embeds_every_bit(secret, bits, seed):
    mark, weights = private_mark(secret, LAYERS, bits, 0.5), random_weights(seed)
    assert mark.matches(weights) < bits
    mark.project(weights)
    assert mark.matches(weights) == bits


def test_projection_moves_little_and_only_its_own_positions():
    first, second = common_mark(bytes(32), LAYERS, 2, 100, 0.5).slices
    before, weights = random_weights(), random_weights()
    first.project(weights)
    assert torch.equal(second.projections(weights), second.projections(before))
    (segment,) = first.segments
    moved = segment.values(weights) - segment.values(before)
    assert 0 < moved.norm() < 0.7 * segment.values(before).norm()


def test_too_many_bits_are_refused_with_the_capacity():
    with pytest.raises(FedsealError, match="capacity of 640 weights is 320 bits"):
        private_mark(bytes(32), {"fc": (10, 64)}, 321, 0.5)
    with pytest.raises(FedsealError, match="capacity is 4 bits a slice"):
        common_mark(bytes(32), LAYERS, 1000, None, 0.5)


def test_expanded_values_have_their_distributions():
    normal = expansion.normal(bytes(32), "a", (100_000,))
    assert abs(normal.mean()) < 0.01 and abs(normal.std() - 1) < 0.01
    assert abs(expansion.bits(bytes(32), "a", 100_000).float().mean() - 0.5) < 0.005
    counts = expansion.integers(bytes(32), "a", 70_000, 7).bincount()
    assert (counts - 10_000).abs().max() < 4 * math.sqrt(10_000)
