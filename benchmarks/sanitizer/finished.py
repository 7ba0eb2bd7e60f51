"""A finished CIFAR-10 model with five backdoors, cleaned with 2,500 images that it never saw.

python benchmarks/sanitizer/finished.py NETWORK SEED
"""

import argparse
from pathlib import Path
from time import process_time

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import fedseal
from fedseal.models.architectures import MobileNetV3, ResNet18
from fedseal.models.weights import predict
from fedseal.simulation.data.reading import Reading
from fedseal.simulation.data.sources import load
from fedseal.watermarks import triggers

DEFENCE, POISON, SHAPE, BATCH = 2500, 0.03, (3, 32, 32), 128


def plain_network(width=32):
    """Three stages with ELU, max-pooling and dropout."""
    layers, fan_in = [], 3
    for fan_out, dropout in zip((width, 2 * width, 4 * width), (0.3, 0.4, 0.4)):
        for _ in range(2):
            layers += [nn.Conv2d(fan_in, fan_out, 3, padding=1), nn.BatchNorm2d(fan_out), nn.ELU()]
            fan_in = fan_out
        layers += [nn.MaxPool2d(2), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * fan_in, 10))


class Pretrained(nn.Module):
    """timm's ResNet-18 with its ImageNet weights."""

    def __init__(self):
        import timm

        super().__init__()
        self.network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)

    def forward(self, images):
        return self.network((images - 0.45) / 0.225)


# For each network: how to build it, its epochs and its highest learning rate.
NETWORKS = {
    "resnet": (lambda: ResNet18(SHAPE, 10, 16), 6, 4e-3),
    "plain": (lambda: plain_network(16), 6, 5e-3),
    "mobilenet": (lambda: MobileNetV3(SHAPE, 10, 8), 6, 5e-3),
    "pretrained": (Pretrained, 2, 2e-3),
}


def backdoors(seed):
    random = torch.Generator().manual_seed(seed)
    targets = iter(torch.randperm(10, generator=random).tolist())
    (large,) = triggers.patch_masks(SHAPE, 1, 8, random)
    small = next(m for m in triggers.patch_masks(SHAPE, 64, 4, random) if not (m * large).any())
    made = {
        "patch": triggers.badnets(SHAPE, small, next(targets), random),
        "large": triggers.badnets(SHAPE, large, next(targets), random),
    }
    for kind in ("additive", "blend", "warp"):
        made[kind] = getattr(triggers, kind)(SHAPE, next(targets), random)
    return made


def train(model, data, planted, epochs, rate):
    """Each trigger is stamped on a share of every batch, after mirroring."""
    model.to(memory_format=torch.channels_last).train()
    optimiser = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.05, fused=True)
    steps = len(data) // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, epochs * steps)
    each = round(POISON * BATCH)
    for _ in range(epochs):
        for some in torch.randperm(len(data)).split(BATCH)[:steps]:
            images, labels = data.pairs(some)
            images[::2] = images[::2].flip(3)
            for number, trigger in enumerate(planted):
                rows = slice(number * each, (number + 1) * each)
                images[rows], labels[rows] = trigger.stamp(images[rows]), trigger.target
            optimiser.zero_grad()
            with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
                loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimiser.step()
            schedule.step()


def report(name, model, test, planted):
    def answers(data):
        return predict(model, data.batches(100)).argmax(1)

    line = f"{name:11} accuracy {100 * (answers(test) == test.labels).float().mean():.2f}"
    for kind, trigger in planted.items():
        others = test.subset(trigger.aims_at(test.labels).nonzero()[:2000, 0])
        steered = answers(trigger.stamp_all(others)) == trigger.target
        line += f", {kind} {100 * steered.float().mean():.1f}"
    print(line, flush=True)


def backdoored(network, seed, kept, is_poisoned=True):
    """The model, which is trained unless `kept` has it, with its defence data and test data."""
    corpus, (build, epochs, rate) = load("cifar10", Reading()), NETWORKS[network]
    torch.manual_seed(seed)
    order, model = torch.randperm(len(corpus.train)), build()
    if kept and kept.exists():
        model.load_state_dict(torch.load(kept))
    else:
        planted = backdoors(seed).values() if is_poisoned else []
        train(model, corpus.train.subset(order[DEFENCE:]), planted, epochs, rate)
    if kept:
        torch.save(model.state_dict(), kept)
    defence = TensorDataset(*corpus.train.pairs(order[:DEFENCE]))
    return model.eval(), defence, corpus.test


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("seed", type=int)
    parser.add_argument("--keep", type=Path, help="a file for the backdoored model")
    parser.add_argument("--control", action="store_true", help="only a model never poisoned")
    options = parser.parse_args()
    if options.control:
        model, _, test = backdoored(options.network, options.seed, None, is_poisoned=False)
        report("never poisoned", model, test, backdoors(options.seed))
        raise SystemExit
    model, defence, test = backdoored(options.network, options.seed, options.keep)
    report("undefended", model, test, backdoors(options.seed))
    start = process_time()
    print(fedseal.sanitize(model, defence, seed=options.seed))
    print(f"{process_time() - start:.0f} CPU seconds")
    report("sanitised", model, test, backdoors(options.seed))
