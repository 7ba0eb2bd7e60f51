"""Innocents whose uploads are in the suspect: python benchmarks/fingerprints/hard_case.py [SEED...]

A large model, few clients and a heavy weight decay give their offsets the most weight.
"""

import sys
import tempfile

import torch
from federations import RECIPIENTS, SEEDS, Images, federate, mean, mixed, train
from torch import nn

import fedseal
from fedseal.fingerprints.carried import carried_offsets
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.history import history_of


class Wide(Images):
    """Ten million weights, three clients, and a weight decay that takes 3% a round."""

    clients, each, chosen, rounds, batch, rate = 3, 128, 3, 3, 32, 0.05

    def build(self):
        layers = nn.Linear(784, 2816), nn.ReLU(), nn.Linear(2816, 2816), nn.ReLU()
        return nn.Sequential(nn.Flatten(), *layers, nn.Linear(2816, 10))

    def optimiser(self, model, rate):
        return torch.optim.SGD(model.parameters(), self.rate, weight_decay=0.15, fused=True)


def hard_case(task, seed, folder):
    keeper = fedseal.Fingerprinter(folder, secret=f"hard {seed}".encode())
    model, models = federate(task, seed, keeper)
    thief, *innocents = RECIPIENTS[:3]
    own = [keeper.issue(weights, to=thief) for weights in models]
    task.load(model, own[1])
    upload = train(task, model, torch.arange(task.each), task.optimiser(model, task.rate))
    suspects = {
        "the first round's copy": own[0],
        "the last round's copy": own[-1],
        "round 2's copy, trained": upload,
        "the mean of all rounds": mean(own),
        "extrapolated back from round 3": mixed((2, own[1]), (-1, own[2])),
        "the same, and trained": mixed((1, upload), (1, own[1]), (-1, own[2])),
        "unmarked, extrapolated back": mixed((2, models[1]), (-1, models[2])),
    }
    second = history_of(KeeperFolder(folder)).models[1]
    back = suspects["extrapolated back from round 3"]
    naive = carried_offsets(back, second.weights, second.marking, second.secrets)
    highest = max(abs(naive[name].share) for name in innocents)
    print(f"  going back gives innocents a share of up to {highest:.3f}")
    for title, suspect in suspects.items():
        found = fedseal.trace(suspect, folder)
        highest = max(map(found.scores.get, innocents))
        scores = f"thief {found.scores[thief]:.0f}, innocents up to {highest:.1f}"
        print(f"  {title}: {scores}, named {found.recipients}", flush=True)


task = Wide("fashion-mnist")
for seed in map(int, sys.argv[1:] or SEEDS):
    print(f"seed {seed}:")
    with tempfile.TemporaryDirectory() as folder:
        hard_case(task, seed, folder)
