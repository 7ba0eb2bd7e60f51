"""Who is named after each theft: python benchmarks/fingerprints/thefts.py TASK FOLDER [SEED...]

It uses the runs that accuracy.py left in FOLDER. A score is that of the least exposed leaker.
"""

import sys
from collections import defaultdict
from pathlib import Path

import torch
from federations import (
    RECIPIENTS,
    SEEDS,
    accuracy,
    finished_run,
    mean,
    merged,
    mixed,
    task_named,
    train,
)

import fedseal
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.simulation.attacks.leaking import against_base, low_rank
from fedseal.simulation.attacks.rounding import rounded


def each_matrix(weights, change):
    return {name: change(t) if t.ndim > 1 else t for name, t in weights.items()}


def median(models):
    return {name: torch.stack([w[name] for w in models]).median(0).values for name in models[0]}


def image_thefts(task, model, copies, first):
    """The thief has the last 10,000 training images. In Fashion-MNIST no client had them."""
    task.batch, last = 50, len(task.train[1])

    def tuned(weights, images=10_000, epochs=3, adam=False):
        task.load(model, weights)
        optimiser = torch.optim.SGD(model.parameters(), 0.01, 0.9)
        order = torch.cat([last - 1 - torch.randperm(images) for _ in range(epochs)])
        return train(
            task, model, order, torch.optim.Adam(model.parameters()) if adam else optimiser
        )

    own, head = copies[0], {n: t for n, t in task.weights(task.build()).items() if n[0] == "9"}
    yield "as issued", 1, own
    yield "a new head, untrained", 1, own | head
    yield "lightly tuned", 1, tuned(own, 500, 5)
    yield "tuned", 1, tuned(own)
    yield "tuned with Adam", 1, tuned(own, adam=True)
    yield "4 bits", 1, each_matrix(own, lambda t: rounded(t, 4))
    pruned = each_matrix(own, lambda t: t * (t.abs() > t.abs().quantile(0.7)))
    yield "70% pruned, lightly tuned", 1, tuned(pruned, 500, 5)
    cut = each_matrix(own, lambda t: low_rank(t, 0.25))
    yield "a quarter of the rank, lightly tuned", 1, tuned(cut, 500, 5)
    for factor in (0.05, 0.1, 0.2):
        yield f"rank 8 against the base, less {factor}", 1, against_base(own, first, 8, factor)
    for count in (4, 10, 50):
        yield f"mean of {count}", count, mean(copies[:count])
    yield "median of 10", 10, median(copies[:10])
    yield "mean of 10, tuned", 10, (ten := tuned(mean(copies[:10])))
    yield "then noise", 10, each_matrix(ten, lambda t: t + 0.5 * t.std() * torch.randn_like(t))


def lora_thefts(task, model, copies, _):
    def tuned(weights):
        task.load(model, weights)
        return train(task, model, torch.randperm(160), task.optimiser(model, 1e-3))

    yield "as issued", 1, copies[0]
    yield "tuned", 1, tuned(copies[0])
    yield "mean of 10", 10, mean(copies[:10])
    yield "mean of 10, tuned", 10, tuned(mean(copies[:10]))


def own_rounds(keeper, models):
    """Of the client that trained most often."""
    on_record = list(KeeperFolder(keeper.folder).models.values())
    name = max(RECIPIENTS, key=lambda name: sum(name in m.recipients for m in on_record))
    own = [keeper.issue(w, name) for w, m in zip(models, on_record) if name in m.recipients]
    yield "mean of own rounds", [name], mean(own)
    yield "own rounds, extrapolated forward", [name], mixed((2, own[-1]), (-1, own[-2]))
    yield "own rounds, extrapolated back", [name], mixed((2, own[-2]), (-1, own[-1]))


task, rows, is_lora = task_named(sys.argv[1]), defaultdict(list), sys.argv[1] == "lora"
for seed in map(int, sys.argv[3:] or SEEDS):
    keeper, models, _ = finished_run(task, seed, Path(sys.argv[2], str(seed)))
    torch.manual_seed(seed)
    model, base = task.build(), task.base().state_dict() if is_lora else None
    copies = [keeper.issue(models[-1], to=name) for name in RECIPIENTS[:50]]
    thefts = (lora_thefts if is_lora else image_thefts)(task, model, copies, models[0])
    thefts = [(theft, RECIPIENTS[:count], suspect) for theft, count, suspect in thefts]
    for theft, leakers, suspect in [*thefts, *own_rounds(keeper, models)]:
        found = fedseal.trace(merged(suspect, base) if is_lora else suspect, keeper.folder, base)
        missed, wrong = set(leakers) - set(found.recipients), set(found.recipients) - set(leakers)
        score = min(found.scores[name] for name in leakers)
        kept = "" if is_lora else f" at {accuracy(task, model, suspect, 1000):.0f}%"
        rows[theft].append(f"{score:.1f}{kept}, missed {len(missed)}, innocents {len(wrong)}")
    print(f"seed {seed}: threshold {found.threshold:.2f}", flush=True)
for theft, cells in rows.items():
    print(theft, *cells, sep=" | ")
