"""Few defence images are varied, but never in a way that wakes a backdoor that was found."""

import pytest
import torch
from torch.nn import functional as F

from fedseal.schemes.sanitizer.augmentation import Augmentation
from fedseal.schemes.sanitizer.pool import TriggerPool
from fedseal.schemes.sanitizer.searching import FoundBackdoor
from fedseal.watermarks import triggers


@pytest.mark.parametrize("are_few", [False, True])
@pytest.mark.parametrize("may_shift", [False, True])
def test_only_unlabelled_ones_of_few_images_move_and_by_a_pixel(server, are_few, may_shift):
    squares = F.pad(torch.ones(64, 1, 2, 2), (13,) * 4)
    augmentation = Augmentation(server.with_weights({}), server, are_few)
    varied = augmentation.applied_to(squares, may_shift)
    assert torch.equal(varied[::2], squares[::2])
    assert torch.allclose(varied, squares) != (are_few and may_shift)
    assert torch.allclose(varied[..., 12:16, 12:16].sum((1, 2, 3)), torch.tensor(4.0))


@pytest.mark.parametrize(("success", "is_likely"), [(0.3, False), (0.9, True)])
def test_the_pool_knows_of_a_likely_warp(server, success, is_likely):
    warp, pool = triggers.warp(server.shape, 3, torch.Generator()), TriggerPool(server.shape, [])
    pool.add([FoundBackdoor(warp, "warp", success)], is_thorough=True)
    assert pool.has_likely_warp == is_likely
