"""Dividing examples among clients. Every rule ends in one pass and leaves no client empty."""

import heapq
import math

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.randomness import numpy_generator


def parse(rule: str) -> tuple[str, float]:
    kind, _, text = (part.strip() for part in rule.lower().partition(":"))
    if kind in ("iid", "folders") and not text:
        return kind, 0
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if 0 < value < math.inf and (kind == "dirichlet" or (kind == "classes" and value % 1 == 0)):
        return kind, value
    raise ValueError("write iid, dirichlet:ALPHA (above 0), classes:K (a whole number) or folders")


def partition(labels: Tensor, rule: str, clients: int, seed: int) -> list[Tensor]:
    """Each client's positions, shuffled. They are disjoint and cover every example."""
    if clients > len(labels):
        raise FedsealError(
            f"There are {clients} clients and only {len(labels)} training examples. "
            "Lower federation.clients, or bring more data."
        )
    kind, value = parse(rule)
    random = numpy_generator(seed, "partition")
    order = random.permutation(len(labels))
    shuffled = labels.numpy()[order]
    by_class = [order[shuffled == label] for label in np.unique(shuffled)]
    if kind == "iid":
        shares = [share.tolist() for share in np.array_split(order, clients)]
    elif kind == "dirichlet":
        shares = _dirichlet(by_class, value, clients, random)
    else:
        shares = _k_classes(by_class, int(value), clients, random)
    _feed_the_empty(shares)
    return [torch.from_numpy(random.permutation(share)) for share in shares]


def _dirichlet(
    by_class: list[np.ndarray], alpha: float, clients: int, random: np.random.Generator
) -> list[list[int]]:
    shares: list[list[int]] = [[] for _ in range(clients)]
    for members in by_class:
        cuts = np.cumsum(random.dirichlet(np.full(clients, alpha)))[:-1] * len(members)
        for share, piece in zip(shares, np.split(members, cuts.round().astype(int))):
            share += piece.tolist()
    return shares


def _k_classes(
    by_class: list[np.ndarray], each: int, clients: int, random: np.random.Generator
) -> list[list[int]]:
    classes = len(by_class)
    if not each <= classes <= each * clients:
        raise FedsealError(
            f"data.partition: {clients} clients cannot share {classes} classes at {each} each. "
            f"Choose K from {math.ceil(classes / clients)} to {classes}."
        )
    holders: list[list[int]] = [[] for _ in by_class]
    for client in range(clients):
        least_held = np.argsort([len(held) for held in holders] + random.random(classes))
        for label in least_held[:each]:
            holders[label].append(client)
    shares: list[list[int]] = [[] for _ in range(clients)]
    for members, held in zip(by_class, holders):
        for client, piece in zip(held, np.array_split(members, len(held))):
            shares[client] += piece.tolist()
    return shares


def _feed_the_empty(shares: list[list[int]]) -> None:
    """Redrawing until nobody is empty may never end, so the richest client gives one up."""
    richest = [(-len(share), client) for client, share in enumerate(shares)]
    heapq.heapify(richest)
    for share in shares:
        if not share:
            size, donor = richest[0]
            share.append(shares[donor].pop())
            heapq.heapreplace(richest, (size + 1, donor))
