"""Federations with the habits of real clients and servers, each drawn from a seed.

They train a small network on the sample of Fashion-MNIST that is packaged with fedseal.
"""

import random
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

from fedseal import FedsealError, Fingerprinter
from fedseal.simulation.data.reading import Reading
from fedseal.simulation.data.sources import load


@cache
def data():
    train = load("sample", Reading()).train
    return F.avg_pool2d(train.inputs(), 2).flatten(1), train.labels


def mixed(*parts):
    """The sum of (coefficient, weights) pairs."""
    return {name: sum(share * weights[name] for share, weights in parts) for name in parts[0][1]}


@dataclass
class Member:
    """A client, its habits, and what it keeps between rounds."""

    name: str
    weight: float
    blend: float
    """The share of its own last model in what it starts a round from."""
    keeps_head: bool
    is_restored: bool
    model: nn.Module
    optimiser: torch.optim.Optimizer
    last: dict | None = None


class Federation:
    """Trains on creation. `final` is the server's last model."""

    def __init__(self, seed, folder):
        self.draw = draw = random.Random(seed)
        torch.manual_seed(seed)
        self.folder, self.width = folder, draw.choice([32, 64, 128])
        self.keeper = Fingerprinter(folder, secret=f"habits {seed}".encode())
        self.steps, self.rounds = draw.choice([2, 8, 24]), draw.randint(2, 6)
        self.missing, self.stale = draw.choice([0, 0, 0.3]), draw.choice([0, 0, 0.3])
        self.restores_against_wrong_round = draw.random() < 0.5
        self.server_momentum = draw.choice([0, 0, 0.5, 0.9])
        self.ending = draw.choice(["issued", "issued", "remembered", "unrecorded"])
        self.reissues = draw.random() < 0.25
        blending, personal = draw.choice([0, 0.5, 1]), draw.choice([0, 0, 1])
        unrestored = draw.choice([0, 0, 0.3, 1])
        self.members = [
            self._member(f"member-{number}", blending, personal, unrestored)
            for number in range(round(2 * 10 ** draw.random()))
        ]
        self.models, self.uploads = [self.network().state_dict()], []
        self._late, self._velocity = [], None
        for _ in range(self.rounds):
            self._round()
        self.final = self.models[-1]
        if self.ending == "remembered":
            self.keeper.remember(self.final)
        if self.ending == "issued":
            self.last_copies = self._issued_to_all()

    def network(self, weights=None):
        model = nn.Sequential(nn.Linear(196, self.width), nn.ReLU(), nn.Linear(self.width, 10))
        if weights:
            model.load_state_dict(weights)
        return model

    def optimiser(self, model):
        decay = self.draw.choice([0, 5e-4, 0.05])
        if self.draw.random() < 0.25:
            return torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=decay)
        momentum = self.draw.choice([0, 0.9])
        return torch.optim.SGD(model.parameters(), 0.02 if momentum else 0.1, momentum, 0, decay)

    def trained(self, model, optimiser, steps):
        inputs, labels = data()
        for batch in torch.randint(len(labels), (steps, 32)):
            optimiser.zero_grad()
            F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimiser.step()
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def tuned(self, weights):
        model = self.network(weights)
        return self.trained(model, self.optimiser(model), self.draw.choice([5, 20, 60]))

    def _member(self, name, blending, personal, unrestored):
        draw, model = self.draw, self.network()
        blend = draw.uniform(0.2, 0.8) if draw.random() < blending else 0
        keeps_head, is_restored = draw.random() < personal, draw.random() >= unrestored
        weight = draw.uniform(1, 2)
        return Member(name, weight, blend, keeps_head, is_restored, model, self.optimiser(model))

    def _issued_to_all(self):
        return {m.name: self.keeper.issue(self.models[-1], to=m.name) for m in self.members}

    def _round(self):
        draw, sent = self.draw, self.models[-1]
        self.last_copies = self._issued_to_all()
        arrived, self._late = self._late, []
        always = draw.sample(self.members, 2)  # a mean of one upload would be that member's model
        for member in self.members:
            if member not in always and draw.random() < self.missing:
                continue
            upload = self._upload(member, self.last_copies[member.name])
            is_late = member not in always and draw.random() < self.stale
            (self._late if is_late else arrived).append((member, upload, sent))
        total, parts = sum(member.weight for member, *_ in arrived), []
        for member, upload, answered in arrived:
            if member.is_restored:
                against = sent if self.restores_against_wrong_round else answered
                upload = self.keeper.restore(upload, member.name, against)
            parts.append((member.weight / total, upload))
        move = mixed(*parts, (-1, sent))
        if self._velocity:
            move = mixed((1, move), (self.server_momentum, self._velocity))
        self._velocity = move
        self.models.append(mixed((1, sent), (1, move)))

    def _upload(self, member, copy):
        start = dict(copy)
        if member.last:
            start = mixed((1 - member.blend, copy), (member.blend, member.last))
            start |= {n: t for n, t in member.last.items() if member.keeps_head and n[0] == "2"}
        member.model.load_state_dict(start)
        member.last = self.trained(member.model, member.optimiser, self.steps)
        self.uploads.append((member.name, member.last))
        return member.last

    def reissued_copy(self, to):
        """A member's tuned copy goes to a newcomer. If that is refused, its offset comes off."""
        name, copy = self.draw.choice(sorted(self.last_copies.items()))
        tuned, sent = self.tuned(copy), self.models[-1 if self.ending == "issued" else -2]
        try:
            return self.keeper.issue(tuned, to=to)
        except FedsealError:
            return self.keeper.issue(self.keeper.restore(tuned, name, sent), to=to)
