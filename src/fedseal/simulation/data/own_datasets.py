"""A simulation's data from the user's own data sets, one for each client."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset

from fedseal.data.datasets import DatasetReader, examples_from
from fedseal.data.rows import Collate
from fedseal.data.scaling import white_of_bytes
from fedseal.errors import FedsealError
from fedseal.simulation.data.classes import number_classes
from fedseal.simulation.data.corpus import Corpus


def from_datasets(
    datasets: Sequence[Any],
    test: Any,
    *,
    collate_fn: Collate | None = None,
    any_targets: bool = False,
    keep_unseen: bool = False,
    model: nn.Module | None = None,
) -> Corpus:
    """A data set for each client, and one to test on. Their classes are numbered together.

    With `any_targets`, only text labels are numbered, and all other targets stay as they are.
    """
    titles = [*(f"Client {at}'s data set" for at in range(len(datasets))), "The test set"]
    readers = [
        DatasetReader(data, title, collate_fn, any_targets, model)
        for data, title in zip([*datasets, test], titles)
    ]
    names, labels = _numbered([reader.labels() for reader in readers], any_targets, keep_unseen)
    *clients, tested = readers
    sizes = [reader.size for reader in clients]
    starts = torch.tensor([0, *accumulate(sizes)])
    together = DatasetReader(
        ConcatDataset(datasets), "The clients' data", collate_fn, any_targets, model
    )
    white = white_of_bytes({title: reader.highest_byte for title, reader in zip(titles, readers)})
    for reader in (*readers, together):
        reader.white = white

    def pairs(positions: Tensor) -> tuple[Any, Any]:
        owner, *others = (torch.bucketize(positions, starts, right=True) - 1).unique().tolist()
        if others:
            return together.pairs(positions)
        return clients[owner].pairs(positions - starts[owner])

    in_memory = all(reader.in_memory for reader in clients)
    train = examples_from(pairs, sum(sizes), torch.cat(labels[:-1]) if labels else None, in_memory)
    held_out = examples_from(
        tested.pairs, tested.size, labels[-1] if labels else None, tested.in_memory
    )
    return Corpus(train, held_out, names, list(torch.arange(len(train)).split(sizes)))


def _numbered(
    found: list[np.ndarray | None], any_targets: bool, keep_unseen: bool
) -> tuple[list[str], list[Tensor]]:
    labels = [part for part in found if part is not None]
    is_text = [part.dtype.kind == "U" for part in labels]
    if any(is_text) and sum(is_text) < len(found):
        raise FedsealError("Some data sets have text labels and others numbers. Use one kind.")
    if len(labels) < len(found):
        return [], []
    if any_targets and not any(is_text):
        return [], list(map(torch.from_numpy, labels))
    return number_classes(labels, keep_unseen)
