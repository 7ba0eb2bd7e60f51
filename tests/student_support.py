"""A small classifier of real images, its copies, and the students that a thief distils."""

import copy
from functools import cache

import torch
from support import sample
from torch import nn
from torch.nn import functional as F

from fedseal import Fingerprinter
from fedseal.randomness import seeded

NAMES = [f"site-{number}" for number in range(10)]
LOSS = 2.0
"""With so few images, a student needs a larger offset than the default."""


@cache
def images(part):
    """The owner's, the thief's or the keeper's, and their labels."""
    inputs, labels = sample(test=part == "keeper")
    rows = {"owner": slice(3000), "thief": slice(3000, None), "keeper": slice(None)}[part]
    return F.avg_pool2d(inputs[rows], 2) * 3 - 1, labels[rows]


def examples():
    return images("keeper")[0]


def network(weights=None, hidden=64):
    model = nn.Sequential(nn.Flatten(), nn.Linear(196, hidden), nn.ReLU(), nn.Linear(hidden, 10))
    if weights:
        model.load_state_dict(weights)
    return model


def trained(model, inputs, targets, steps=600, temperature=1.0):
    model = copy.deepcopy(model)
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    for step, rows in enumerate(torch.randint(len(inputs), (steps, 64))):
        optimiser.param_groups[0]["lr"] = 0.01 * (1 - step / steps)
        optimiser.zero_grad()
        F.cross_entropy(model(inputs[rows]) / temperature, targets[rows]).backward()
        optimiser.step()
    return model


@cache
def teacher():
    with seeded(0, "teacher"):
        return trained(network(), *images("owner"))


def student_of(model, temperature=4.0):
    inputs = images("thief")[0]
    targets = (model(inputs) / temperature).softmax(1).detach()
    return trained(network(hidden=40), inputs, targets, 1000, temperature)


def issued(folder, names=NAMES, loss=LOSS, model=None, **settings):
    keeper, model = Fingerprinter(folder, **settings), model or teacher()
    given = {"model": model, "examples": examples(), "loss": loss}
    return keeper, {name: keeper.issue(model.state_dict(), name, **given) for name in names}


class Served:
    """A model behind an API, which counts its queries."""

    def __init__(self, model, form=lambda scores: scores.softmax(1), limit=float("inf")):
        self._answer, self.limit, self.asked = lambda rows: form(model(rows)), limit, 0

    def __call__(self, inputs):
        if self.asked >= self.limit:
            raise ConnectionError("the server went away")
        self.asked += len(inputs)
        return self._answer(inputs)
