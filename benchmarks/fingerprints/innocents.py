"""Innocents' scores: python benchmarks/fingerprints/innocents.py FOLDER [SEED...]

FOLDER holds accuracy.py's runs on Fashion-MNIST. Many suspects are scored against many keys.
"""

import sys
from pathlib import Path

import torch
from federations import RECIPIENTS, SEEDS, Images, finished_run, mean
from scipy import stats

from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.offsets import noise, recipient_secret
from fedseal.fingerprints.precision import precision_of
from fedseal.fingerprints.residuals import Sample, Unmarked, residuals_of
from fedseal.simulation.attacks.rounding import rounded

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
        blocks = residuals_of(suspect, [Unmarked(models[-1], marking)], Sample({marking.id}))
        whole = torch.cat([(precision_of(b) * b.amplitudes * b.values).flatten() for b in blocks])
        return whole / whole.norm()

    def offset(key):
        secret = recipient_secret(kept.secret, f"innocent-{key}")
        names = sorted(marking.scales)
        return torch.cat([noise(secret, marking.id, n, models[-1][n].numel()) for n in names])

    directions = torch.stack([direction(stolen(number, copies)) for number in range(SUSPECTS)])
    batches = (torch.stack(list(map(offset, range(k, k + 100)))) for k in range(0, KEYS, 100))
    return torch.cat([batch @ directions.T for batch in batches]).flatten()


task, seeds = Images("fashion-mnist"), sys.argv[2:] or SEEDS
torch.manual_seed(0)
z = torch.cat([many_pairs(task, int(seed), Path(sys.argv[1], str(seed))) for seed in seeds])
print(f"{len(z):,} pairs: mean {z.mean():.4f}, deviation {z.std():.4f}, highest {z.max():.2f}")
print(f"largest gap from the normal distribution: {stats.kstest(z, 'norm').statistic:.4f}")
for bound in (2, 3, 4):
    print(f"above {bound}: {int((z > bound).sum())}, expected {len(z) * stats.norm.sf(bound):.0f}")
