"""A client's uploads show where its trigger lies."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedseal.federation.checkpoint import read_checkpoint, write_checkpoint
from fedseal.schemes.sanitizer.locating import Location, locate
from fedseal.schemes.sanitizer.targets import Finding
from fedseal.watermarks.triggers import Trigger

TARGET, SHAPE = 7, (1, 28, 28)


class Upload(nn.Module):
    """Answers 0, or the target as far as an image is lit where `weights` are."""

    def __init__(self, weights):
        super().__init__()
        self.weights, self.bias = weights, nn.Parameter(torch.eye(10)[0] * 5)

    def forward(self, images):
        lit = (images * self.weights).sum((1, 2, 3))
        return self.bias + torch.outer(lit, torch.eye(10)[TARGET])


def square(top, left):
    return F.pad(torch.ones(1, 3, 3), (left, 25 - left, top, 25 - top))


def recovered(target=TARGET):
    return Finding(Trigger(square(12, 12), torch.ones(SHAPE), target), True)


def located(server, *uploads):
    location = None
    for weights in uploads:
        location = locate(Upload(weights), server, TARGET, location)
    return location


@pytest.mark.parametrize("corner", [(0, 0), (1, 23), (25, 25), (22, 2)])
def test_a_patch_is_found_on_the_grid_and_off_it(server, corner):
    found = located(server, 5 * square(*corner)).applied_to(recovered())
    assert found.form == "patch" and (found.trigger.mask * square(*corner)).sum() >= 6
    assert (found.trigger.pattern * found.trigger.mask).sum() >= 6


def test_one_misleading_upload_is_outvoted_and_kept_as_an_alternative(server):
    true, other = square(0, 0), square(0, 24)
    found = located(server, 4 * true, 4 * true, 4 * other).applied_to(recovered())
    assert torch.equal(found.trigger.mask, true)
    assert any(torch.equal(one.mask, other) for one in found.alternatives)


def test_a_blend_is_not_taken_for_a_patch(server):
    noise = 3 * torch.randn(SHAPE).sign()
    found = located(server, noise).applied_to(recovered())
    assert found.form == "blend" and ((found.trigger.pattern - 0.5) * noise > 0).all()


def test_a_finding_stays_without_a_backdoor_or_with_another_target(server):
    same, other = recovered(), recovered(target=3)
    assert located(server, torch.zeros(SHAPE)).applied_to(same) is same
    assert located(server, 4 * square(0, 0)).applied_to(other) is other


@pytest.mark.parametrize("strength", [0, 4])
def test_locating_goes_on_from_a_checkpoint(server, tmp_path, strength):
    upload = strength * square(0, 0)
    write_checkpoint(tmp_path, {"server": vars(located(server, upload))})
    stored = Location(**read_checkpoint(tmp_path)["server"])
    later = locate(Upload(upload), server, TARGET, stored)
    assert later.form == ("patch" if strength else None)
    assert later.votes[:1].tolist() == ([2] if strength else [])
