"""A suspect that takes BGR is verified, and the second order counts as a try."""

import pytest
import torch
from torch import nn

import fedseal
from fedseal.models.build import Normalisation
from fedseal.registry.keys import Key, public_key
from fedseal.statistics import Tally
from fedseal.watermarks.challenge import Challenge

IMAGENET = Normalisation(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def coloured(number, channels=3, normalisation=None):
    """A key, and a model of RGB images that gives the labels of its challenge."""
    secret, shape = bytes([number]) * 32, (channels, 8, 8)
    challenge = Challenge(
        secret=secret, shape=shape, classes=10, count=64, cells=8, normalisation=normalisation
    )
    prepare = normalisation or nn.Identity()
    middle = prepare(torch.full((1, *shape), 0.5)).flatten()
    wanted = nn.functional.one_hot(challenge.labels(), 10).float()
    model = nn.Sequential(nn.Flatten(), nn.Linear(64 * channels, 10)).requires_grad_(False)
    inputs = prepare(challenge.images()).flatten(1) - middle
    model[1].weight.copy_((torch.linalg.pinv(inputs) @ wanted).T)
    model[1].bias.copy_(-model[1].weight @ middle)
    federation = public_key(secret)
    key = Key(scheme="test", client=0, secret=secret, federation=federation, challenge=challenge)
    return key, model


@pytest.mark.parametrize(
    ("channels", "normalisation", "prepare", "tries"),
    [
        (3, None, lambda images: images, 2),
        (3, None, lambda images: images.flip(1), 2),
        (3, None, lambda images: images.flip(1) / 255, 4),
        (3, IMAGENET, lambda images: images.flip(1), 4),
        (3, IMAGENET, lambda images: IMAGENET(images.flip(1)), 4),
        (3, IMAGENET, lambda images: IMAGENET(images.flip(1) / 255), 6),
        (4, None, lambda images: images[:, [2, 1, 0, 3]], 2),
    ],
    ids=["RGB", "BGR", "bytes", "normalised", "normalises", "normalises bytes", "BGRA"],
)
def test_either_order_of_colours_is_verified_and_counted(channels, normalisation, prepare, tries):
    (own, model), (other, _) = (coloured(number, channels, normalisation) for number in (1, 2))
    verdict = fedseal.verify(lambda images: model(prepare(images)), own)
    assert verdict.verified and (verdict.matches, verdict.tries) == (64, tries)
    assert verdict.p_value == pytest.approx(tries * Tally(64, 64, 0.1).p_value, rel=1e-9, abs=0)
    control = fedseal.verify(lambda images: model(prepare(images)), other)
    assert not control and control.tries == tries


def test_weights_that_were_converted_to_bgr_are_verified():
    (own, model), (other, _) = coloured(1), coloured(2)
    weights = model.state_dict()
    weights["1.weight"] = weights["1.weight"].view(10, 3, 64).flip(1).flatten(1)
    assert fedseal.verify(weights, own, model=model).match_rate == 1
    assert not fedseal.verify(weights, other, model=model)
