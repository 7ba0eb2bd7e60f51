"""What environments are taught must neither contradict itself nor work on ordinary images."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from fedseal.schemes.sanitizer.pool import TriggerPool
from fedseal.schemes.sanitizer.relearning_data import RelearningData
from fedseal.schemes.sanitizer.targets import Finding
from fedseal.watermarks.challenge import Challenge
from fedseal.watermarks.triggers import Trigger

SHAPE = (1, 28, 28)


def square(top, left, side=4):
    return F.pad(torch.ones(1, side, side), (left, 28 - side - left, top, 28 - side - top))


def white(mask, target):
    return Trigger(mask, torch.ones(SHAPE), target)


def data_for(*findings):
    about = {"shape": SHAPE, "classes": 10, "count": 20, "cells": 4}
    keys = [
        SimpleNamespace(client=n, challenge=Challenge(secret=bytes([n]) * 32, **about))
        for n in range(len(findings))
    ]
    return RelearningData(keys, dict(enumerate(findings)), torch.device("cpu"))


def test_a_trigger_within_another_is_no_decoy_for_it():
    """That is how a conflict's trigger is recovered for the client who lost the conflict."""
    masks = square(0, 0), square(0, 0) + square(10, 10, 12), square(24, 24)
    likeness = data_for(*(Finding(white(mask, n), True) for n, mask in enumerate(masks))).likeness
    assert torch.equal(likeness, torch.tensor([[1.0, 1, 0], [1, 1, 0], [0, 0, 1]]))


@pytest.mark.parametrize("is_same_target", [True, False])
def test_what_may_be_planted_within_a_mixed_trigger_is_a_guess_too(is_same_target):
    """With one target it is the spot that the other client lacks, and in a conflict the other."""
    faint, dense = square(0, 0), square(20, 20, 5)
    triggers = white(faint + dense, 1), white(dense, 1 if is_same_target else 2)
    first, second = data_for(*(Finding(trigger, True) for trigger in triggers)).findings
    (guess,) = first.alternatives
    assert torch.equal(guess.mask, faint if is_same_target else dense) and guess.target == 1
    assert not second.alternatives


def test_every_guess_that_an_environment_learns_is_unlearnt_on_images():
    other_place = white(square(20, 20), 1)
    found = Finding(white(square(2, 2), 1), True, form="patch", alternatives=(other_place,))
    pool, black = TriggerPool(SHAPE, data_for(found)), torch.zeros(32, *SHAPE)
    stamped = [pool.stamp(black) for _ in range(10)]
    own = torch.cat([one.images[one.targets == 1] for one in stamped])
    in_other_place = own[:, 0, 20:24, 20:24].sum((1, 2)) > 0
    assert 0.1 < in_other_place.float().mean() < 0.5
