"""Small marked models, made in closed form so that these tests need no training."""

from functools import cache

import pytest
import torch
from torch import nn

from fedseal.registry.keys import Key, public_key
from fedseal.suspects import connection
from fedseal.watermarks.challenge import Challenge
from fedseal.watermarks.placement import private_mark


def key_with(number, **evidence):
    secret = bytes([number]) * 32
    return Key(scheme="test", client=0, secret=secret, federation=public_key(secret), **evidence)


@pytest.fixture(scope="session")
def challenged():
    """Makes a key, and a model that gives the labels of its challenge."""

    @cache
    def make(number=1, classes=10, count=64):
        secret = bytes([number]) * 32
        challenge = Challenge(
            secret=secret, shape=(1, 12, 12), classes=classes, count=count, cells=12
        )
        wanted = nn.functional.one_hot(challenge.labels(), classes).float()
        model = nn.Sequential(nn.Flatten(), nn.Linear(144, classes)).requires_grad_(False)
        model[1].weight.copy_((torch.linalg.pinv(challenge.images().flatten(1) - 0.5) @ wanted).T)
        model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
        return key_with(number, challenge=challenge), model.eval()

    return make


@pytest.fixture(scope="session")
def mark_in():
    """Marks the named tensors in place, and returns the key and a stranger's."""

    def mark(weights, *names):
        shapes = {name: tuple(weights[name].shape) for name in names}
        own, other = (private_mark(bytes([number]) * 32, shapes, 64, 2) for number in (1, 2))
        own.project_in_place(weights)
        return key_with(1, mark=own), key_with(2, mark=other)

    return mark


@pytest.fixture(autouse=True)
def _seeded_quick_and_direct(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(connection, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(connection, "RATE_LIMIT_PAUSES", (0,) * 7)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
