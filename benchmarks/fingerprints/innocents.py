"""Innocents' scores: python benchmarks/fingerprints/innocents.py FOLDER [SEED...]

FOLDER holds accuracy.py's runs on Fashion-MNIST. The first part scores many suspects against many
keys. The second is the hard case, in which the innocents' own uploads are in the suspect.
"""

import sys
import tempfile
from pathlib import Path

import torch
from federations import RECIPIENTS, SEEDS, Images, federate, finished_run, mean, mixed, train
from scipy import stats
from torch import nn

import fedseal
from fedseal.attacks.rounding import rounded
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.offsets import noise, recipient_secret
from fedseal.fingerprints.residuals import Unmarked, residuals_of
from fedseal.fingerprints.scoring import precision_of

SUSPECTS, KEYS = 200, 1700


def stolen(number, copies):
    """A different mix of copies each time, which is then left, rounded, pruned or made noisy."""
    chosen = torch.randperm(len(copies))[: 1 + number % 5].tolist()
    changes = (
        lambda t: t,
        lambda t: rounded(t, 4),
        lambda t: t * (t.abs() > t.std()),
        lambda t: t + t.std() * torch.randn_like(t),
    )
    mix = mean([copies[place] for place in chosen])
    return {name: changes[number % 4](tensor) for name, tensor in mix.items()}


def many_pairs(task, seed, folder):
    """The scores that `trace` computes for the last model, with all products taken at once."""
    keeper, models, _ = finished_run(task, seed, folder)
    kept = KeeperFolder(keeper.folder)
    marking = list(kept.models.values())[-1].marking
    copies = [keeper.issue(models[-1], to=name) for name in RECIPIENTS]

    def direction(suspect):
        blocks = residuals_of(suspect, [Unmarked(models[-1], marking)], lambda: True)
        whole = torch.cat([(precision_of(block) * block.values).flatten() for block in blocks])
        return whole / whole.norm()

    def offset(key):
        secret = recipient_secret(kept.secret, f"innocent-{key}")
        names = sorted(marking.scales)
        return torch.cat([noise(secret, marking.id, n, models[-1][n].numel()) for n in names])

    directions = torch.stack([direction(stolen(number, copies)) for number in range(SUSPECTS)])
    batches = (torch.stack(list(map(offset, range(k, k + 100)))) for k in range(0, KEYS, 100))
    return torch.cat([batch @ directions.T for batch in batches]).flatten()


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
    kept = KeeperFolder(folder)
    back = mixed((1, suspects["extrapolated back from round 3"]), (-1, models[1]))
    naive = kept.z_scores(list(kept.models.values())[1], back)
    print(f"  with no guard, going back gives innocents {max(map(naive.get, innocents)):.1f}")
    for title, suspect in suspects.items():
        found = fedseal.trace(suspect, folder)
        highest = max(map(found.scores.get, innocents))
        scores = f"thief {found.scores[thief]:.0f}, innocents up to {highest:.1f}"
        print(f"  {title}: {scores}, named {found.recipients}", flush=True)


task, wide, seeds = Images("fashion-mnist"), Wide("fashion-mnist"), sys.argv[2:] or SEEDS
torch.manual_seed(0)
z = torch.cat([many_pairs(task, int(seed), Path(sys.argv[1], str(seed))) for seed in seeds])
print(f"{len(z):,} pairs: mean {z.mean():.4f}, deviation {z.std():.4f}, highest {z.max():.2f}")
print(f"largest gap from the normal distribution: {stats.kstest(z, 'norm').statistic:.4f}")
for bound in (2, 3, 4):
    print(f"above {bound}: {int((z > bound).sum())}, expected {len(z) * stats.norm.sf(bound):.0f}")
for seed in map(int, seeds):
    print(f"the hard case, seed {seed}:")
    with tempfile.TemporaryDirectory() as folder:
        hard_case(wide, seed, folder)
