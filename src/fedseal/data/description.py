"""What was read, in words, so that a misreading is seen before training."""

import logging

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fedseal.data.examples import Corpus, Examples
from fedseal.data.labels import some_of
from fedseal.randomness import seeded

log = logging.getLogger("fedseal")

_SAMPLED, _SAMPLED_OF_A_CLIENT, _SAMPLED_CLIENTS = 64, 8, 1000
_OTHER_SCALE = 50


def describe(corpus: Corpus) -> str:
    """Counts, classes, and the inputs' shapes and values. Warns of a part on another scale."""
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
    _warn_of_scales(samples)
    return ". ".join(sentences) + "."


def _samples(corpus: Corpus) -> dict[str, list[Tensor]]:
    """The input tensors of a batch from each client or the training set, then from the test set."""
    samples = {
        f"client {client}": _sample(corpus.train.subset(owned), _SAMPLED_OF_A_CLIENT)
        for client, owned in enumerate((corpus.owners or [])[:_SAMPLED_CLIENTS])
    }
    samples = samples or {"the training set": _sample(corpus.train, _SAMPLED)}
    return samples | {"the test set": _sample(corpus.test, _SAMPLED)}


def _sample(examples: Examples, most: int) -> list[Tensor]:
    count = min(len(examples), most)
    with seeded(0, "describe"):  # a data set may draw random numbers, which training must not miss
        batch = examples.fetch(torch.arange(count) * len(examples) // count)
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.numel()]


def _span(batches: list[Tensor]) -> str:
    ends = min(b.min().item() for b in batches), max(b.max().item() for b in batches)
    return " to ".join(f"{end:.3g}" if isinstance(end, float) else f"{end:d}" for end in ends)


def _warn_of_scales(samples: dict[str, list[Tensor]]) -> None:
    """Somebody forgot to divide by 255, or divided twice."""
    peaks = {
        name: float(inputs[0].abs().max())
        for name, inputs in samples.items()
        if len(inputs) == 1 and inputs[0].is_floating_point() and inputs[0].any()
    }
    if peaks and max(peaks.values()) > _OTHER_SCALE * min(peaks.values()):
        low, *_, high = sorted(peaks, key=peaks.__getitem__)
        log.warning(
            "Inputs reach %.3g in %s, and only %.3g in %s. Scale all of them alike.",
            *(peaks[high], high, peaks[low], low),
        )
