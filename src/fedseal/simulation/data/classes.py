"""Numbering the classes of all the clients and of the test set together, from 0."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedseal.data.labels import class_column, label_table
from fedseal.errors import FedsealError, nearest
from fedseal.wording import some_of

log = logging.getLogger("fedseal")


def number_classes(
    parts: Sequence[Any], keep_unseen: bool = False
) -> tuple[list[str], list[Tensor]]:
    """The names of the classes in sorted order, and each part's labels as positions among them.

    A part is an array, or a list with a label for each example. The last part is the test set,
    and those before it are the training set, or each client's share of it.
    """
    owners = [f"Client {at}'s" for at in range(len(parts) - 1)] if len(parts) > 2 else ["Training"]
    tables = [label_table(part, owner) for part, owner in zip(parts, [*owners, "Test"])]
    if len(widths := sorted({table.shape[1] for table in tables} - {1})) > 1:
        raise FedsealError(
            f"Some one-hot labels have {widths[0]} columns and others {widths[-1]}. "
            "Encode all of them with the same list of classes."
        )
    columns = [class_column(table, owner) for table, owner in zip(tables, [*owners, "Test"])]
    values, numbers = np.unique(_merge_spellings(np.concatenate(columns)), return_inverse=True)
    if len(values) < 2:
        raise FedsealError("All examples have the same label. A classifier needs two classes.")
    names = [str(value) for value in values]
    counted = names == [str(number) for number in range(len(names))]
    numbered = list(torch.from_numpy(numbers).split([len(column) for column in columns]))
    *held, tested = ([names[number] for number in part.unique().tolist()] for part in numbered)
    in_training = set().union(*held)
    trained = [name for name in names if name in in_training]
    # A few clients often hold only some classes of a test set, under the same numbers.
    is_partial = len(owners) > 1 and counted and not _is_shifted(trained, tested)
    check_test_classes(trained, tested, keep_unseen or is_partial)
    check_spellings([*held, tested], keep_unseen)
    by_client = {f"client {client}": set(own) for client, own in enumerate(held)}
    if values.dtype.kind == "U":
        check_common_classes(by_client, set(tested), keep_unseen)
    elif not keep_unseen:
        _require_one_numbering(by_client, set(tested))
    if not counted:
        pairs = [f"{name} → {number}" for number, name in enumerate(names)]
        log.info("Labels are numbered in sorted order: %s", some_of(pairs, 12))
    return names, numbered


def check_test_classes(trained: Collection[str], tested: Collection[str], keep: bool) -> None:
    """A class that only the test set has is most often one that it spells or numbers otherwise."""
    unseen = sorted(set(tested) - set(trained))
    if not unseen:
        return
    found = f"The test set has classes that training lacks: {some_of(list(map(repr, unseen)))}."
    if keep:
        log.warning("%s No model can learn them, so they lower its accuracy.", found)
        return
    spellings = {_loosely(name): name for name in trained}
    alike = [spellings[_loosely(name)] for name in unseen if _loosely(name) in spellings]
    raise FedsealError(
        f"{found} Training has {some_of(list(map(repr, trained)))}. Label both alike, or set "
        f"data.unseen_classes = 'keep' if that is meant. {nearest('', alike[:1])}".rstrip()
    )


def check_common_classes(clients: Mapping[str, set[str]], tested: set[str], keep: bool) -> None:
    """Refuses clients with no class in common, who may have other names for the same classes.

    They are accepted if further clients or a common test set link their classes.
    """
    first, *_ = clients
    linked, apart = set(clients[first]), [*clients.values(), tested]
    while joining := [classes for classes in apart if classes & linked]:
        apart = [classes for classes in apart if not classes & linked]
        linked.update(*joining)
    other = next((name for name, classes in clients.items() if not classes & linked), None)
    if other and not keep:
        own, theirs = (some_of(sorted(map(repr, clients[name]))) for name in (first, other))
        raise FedsealError(
            f"Clients have no class in common: {first} has {own}, and {other} has {theirs}. Name "
            "the same classes alike, or set data.unseen_classes = 'keep' if they are all different."
        )


def _require_one_numbering(clients: Mapping[str, set[str]], tested: set[str]) -> None:
    """Refuses a client that counts from 1 where the others count from 0, or the reverse."""
    if len(tested) < 2 or tested not in clients.values():
        return
    for name, own in clients.items():
        is_shifted = any(own == {str(int(label) + step) for label in tested} for step in (1, -1))
        both = own | tested
        if is_shifted and own & tested and not any(both <= held for held in clients.values()):
            raise FedsealError(
                f"The labels of {name} start at {min(map(int, own))}, and those of the test set at "
                f"{min(map(int, tested))}, with as many classes. Count them alike, or set "
                "data.unseen_classes = 'keep' if that is meant."
            )


def one_spelling(names: Iterable[str]) -> dict[str, str]:
    """Names that differ only in spaces around them, or in how accents are stored, are one class.

    Each is mapped to the shortest of its spellings.
    """
    shortest: dict[str, str] = {}
    return {
        name: shortest.setdefault(unicodedata.normalize("NFC", name.strip()), name)
        for name in sorted(set(names), key=lambda name: (len(name), name))
    }


def check_spellings(parts: Sequence[Collection[str]], keep: bool) -> None:
    """Refuse names such as Cat and cat, or 1 and 01, unless one of the parts tells them apart."""
    alike = defaultdict(set)
    for name in set().union(*parts):
        alike[_loosely(name)].add(name)
    for names in sorted(sorted(names) for names in alike.values() if len(names) > 1):
        if not keep and not any(set(names) <= set(part) for part in parts):
            raise FedsealError(
                f"Parts of the data spell a class differently: {some_of(list(map(repr, names)))}. "
                "Label them alike, or set data.unseen_classes = 'keep' if they are two classes."
            )


def _is_shifted(trained: Sequence[str], tested: Sequence[str]) -> bool:
    """Whether both ends of the sorted class numbers differ in one direction."""
    return (int(tested[0]) - int(trained[0])) * (int(tested[-1]) - int(trained[-1])) > 0


def _loosely(name: str) -> str:
    return re.sub(r"(?<!\d)0+(?=\d)|(?<=\w)[ _-]+(?=\w)", "", name.strip().casefold())


def _merge_spellings(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind != "U":
        return labels
    names, positions = np.unique(labels, return_inverse=True)
    spelling = one_spelling(names)
    return np.asarray(np.array([spelling[name] for name in names])[positions])
