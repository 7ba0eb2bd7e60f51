"""What was read, in words, so that a misreading is seen before training."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fedseal.data.examples import Examples, rows_at_once
from fedseal.randomness import seeded
from fedseal.simulation.data.corpus import Corpus
from fedseal.wording import some_of

_SAMPLED, _SAMPLED_OF_A_CLIENT, _SAMPLED_CLIENTS = 64, 8, 1000


def describe(corpus: Corpus) -> str:
    """Counts, classes, and the inputs' shapes and values."""
    sentences = [f"Read {len(corpus.train):,} training and {len(corpus.test):,} test examples"]
    if corpus.owners:
        sizes = [len(owned) for owned in corpus.owners]
        sentences.append(f"A client holds {min(sizes):,} to {max(sizes):,}")
    if names := corpus.class_names:
        trained, tested = (
            part.labels.bincount(minlength=len(names)).tolist()
            for part in (corpus.train, corpus.test)
        )
        counts = [f"{name!r} {a:,}+{b:,}" for name, a, b in zip(names, trained, tested)]
        sentences.append(f"{len(names):,} classes (training+test): {some_of(counts, 12)}")
    samples = _samples(corpus)
    for *train, test in zip(*samples.values()):
        shape = "×".join(map(str, train[0].shape[1:])) or "1"
        sentences.append(
            f"Inputs of shape {shape} have sampled values from {_span(train)} in training, and "
            f"from {_span([test])} in the test set"
        )
    return ". ".join(sentences) + "."


def _samples(corpus: Corpus) -> dict[str, list[Tensor]]:
    """The input tensors of a batch from each client or the training set, then from the test set."""
    samples = {
        f"client {client}": sampled_inputs(corpus.train.subset(owned), _SAMPLED_OF_A_CLIENT)
        for client, owned in enumerate((corpus.owners or [])[:_SAMPLED_CLIENTS])
    }
    samples = samples or {"the training set": sampled_inputs(corpus.train, _SAMPLED)}
    return samples | {"the test set": sampled_inputs(corpus.test, _SAMPLED)}


def sampled_inputs(examples: Examples, most: int) -> list[Tensor]:
    """The input tensors of up to `most` evenly spread examples."""
    count = min(len(examples), rows_at_once(examples.probe(), most))
    with seeded(0, "describe"):  # a data set may draw random numbers, which training must not miss
        batch = examples.fetch(torch.arange(count) * len(examples) // count)
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.numel()]


def _span(batches: list[Tensor]) -> str:
    ends = min(b.min().item() for b in batches), max(b.max().item() for b in batches)
    return " to ".join(f"{end:.3g}" if isinstance(end, float) else f"{end:d}" for end in ends)
