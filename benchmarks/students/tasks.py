"""The data and the small networks on which students are distilled."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from fedseal.simulation.data.reading import Reading
from fedseal.simulation.data.sources import load

WORDNET = Path("/usr/share/wordnet")
PART = 10_000
WORDS, LENGTH = 2000, 12


@dataclass
class Task:
    """No two parts share an example. The keeper and the thief get no labels."""

    owner: tuple
    keeper: torch.Tensor
    thief: torch.Tensor
    thief_labels: torch.Tensor
    test: tuple
    teacher: Callable
    students: dict[str, Callable]
    """The first is the usual one."""
    other_data: Callable
    epochs: int
    student_epochs: int = 20
    loss: float | None = None

    @property
    def unseen(self):
        """All the labelled examples that neither training nor issuing has used."""
        return torch.cat([self.test[0], self.thief]), torch.cat([self.test[1], self.thief_labels])


class Centred(nn.Module):
    def forward(self, images):
        return (images - 0.4) * 3.5


def convolutional(channels, widths, hidden, side):
    """Each convolution halves the image."""
    layers = [Centred()]
    for place, width in enumerate(widths):
        kernel = 3 if place else 4
        layers += [nn.Conv2d(channels, width, kernel, 2, 1), nn.BatchNorm2d(width), nn.ReLU()]
        channels, side = width, (side + 1) // 2
    layers += [nn.Flatten(), nn.Linear(channels * side**2, hidden), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden, 10)).to(memory_format=torch.channels_last)


def patches():
    """It cuts an image into patches, and has no BatchNorm."""
    convolutions = nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU()
    head = nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(Centred(), *convolutions, *head)


def dense(inputs, hidden):
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(Centred(), nn.Flatten(), *layers, nn.Linear(hidden, 10))


class TextNetwork(nn.Module):
    """Pools words by their mean, or windows of several words by their maximum."""

    def __init__(self, width, window=0, hidden=128):
        super().__init__()
        self.words = nn.Embedding(WORDS, width, padding_idx=0)
        nn.init.normal_(self.words.weight, std=0.1)
        self.windows = nn.Conv1d(width, 96, window, padding=1) if window else None
        self.hidden = nn.Linear(96 if window else 2 * width, hidden)
        self.head = nn.Linear(hidden, 10)

    def forward(self, ids):
        words = self.words(ids)
        if self.windows:
            pooled = self.windows(words.mT).amax(2).relu()
        else:  # a definition's first words say most
            pooled = torch.cat([words[:, :3].mean(1), words.mean(1)], 1)
        return self.head(self.hidden(pooled).relu())


def images_of(name):
    corpus = load(name, Reading())
    return [(part.inputs(), part.labels) for part in (corpus.train, corpus.test)]


def parts_of(inputs, labels):
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    keeper, thief, owner = order[:PART], order[PART : 2 * PART], order[2 * PART : 5 * PART]
    return (inputs[owner], labels[owner]), inputs[keeper], inputs[thief], labels[thief]


def fashion_mnist():
    train, test = images_of("fashion-mnist")
    students = {
        "MLP": partial(dense, 784, 128),
        "small MLP": partial(dense, 784, 32),
        "deeper CNN": partial(convolutional, 1, (8, 16, 32), 64, 28),
    }
    teacher = partial(convolutional, 1, (16, 32), 128, 28)
    return Task(
        *parts_of(*train), test, teacher, students, lambda: images_of("mnist")[0][0][:PART], 3
    )


def cifar10():
    train, test = images_of("cifar10")
    students = {
        "patch CNN": patches,
        "MLP": partial(dense, 3072, 64),
    }
    teacher = partial(convolutional, 3, (16, 32, 48), 128, 32)
    parts = parts_of(*train)

    def upside_down():
        return parts[2].flip(2)

    return Task(*parts, test, teacher, students, upside_down, 4, 12)


def definitions(kind):
    """WordNet's definitions as lists of words, each with the number of its lexicographer file."""
    for line in (WORDNET / f"data.{kind}").read_text().splitlines():
        if not line.startswith(" "):
            gloss = line.partition("|")[2].partition(";")[0]
            yield re.findall("[a-z]+", gloss.lower())[:LENGTH], int(line.split()[1])


def wordnet():
    """Which of the ten largest groups of nouns a definition is of, such as animals or acts."""
    rows = list({" ".join(words): (words, group) for words, group in definitions("noun")}.values())
    groups = [group for group, _ in Counter(group for _, group in rows).most_common(10)]
    rows = [(words, groups.index(group)) for words, group in rows if group in groups]
    common = Counter(word for words, _ in rows for word in words).most_common(WORDS - 2)
    numbers = {word: number for number, (word, _) in enumerate(common, 2)}

    def encoded(texts):
        ids = [[numbers.get(word, 1) for word in words] for words in texts]
        return torch.tensor([row + [0] * (LENGTH - len(row)) for row in ids])

    def other_data():
        texts = [words for kind in ("verb", "adj") for words, _ in definitions(kind)]
        return encoded(texts[::3][:PART])

    inputs, labels = encoded(words for words, _ in rows), torch.tensor([g for _, g in rows])
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(1))
    test, train = order[:PART], order[PART:]
    students = {"bag of words": partial(TextNetwork, 32), "small CNN": partial(TextNetwork, 16, 2)}
    parts = parts_of(inputs[train], labels[train])
    teacher = partial(TextNetwork, 32, 3)
    return Task(*parts, (inputs[test], labels[test]), teacher, students, other_data, 3)


TASKS = {"fashion-mnist": fashion_mnist, "cifar10": cifar10, "wordnet": wordnet}


def trained(make, inputs, targets, epochs, seed, temperature=1.0, rate=5e-3):
    """The targets are labels, or a teacher's logits."""
    torch.manual_seed(seed)
    model, size = make(), 128
    if targets.is_floating_point():
        targets = (targets / temperature).softmax(-1)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    steps = epochs * -(-len(inputs) // size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps)
    for _ in range(epochs):
        for rows in torch.randperm(len(inputs)).split(size):
            optimiser.zero_grad()
            F.cross_entropy(model(inputs[rows]) / temperature, targets[rows]).backward()
            optimiser.step()
            schedule.step()
    return model.eval().requires_grad_(False)


@torch.no_grad()
def outputs(model, inputs):
    return torch.cat([model(rows) for rows in inputs.split(250)])
