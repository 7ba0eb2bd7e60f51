"""Labels as people store them, brought to classes that are counted from 0."""

import logging
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import FedsealError, nearest

log = logging.getLogger("fedseal")


def number_classes(
    parts: Sequence[Any], keep_unseen: bool = False
) -> tuple[list[str], list[Tensor]]:
    """The names of the classes in sorted order, and each part's labels as positions among them.

    A part is an array, or a list with a label for each example. The last part is the test set,
    and those before it are the training set, or each client's share of it.
    """
    owners = [f"Client {at}'s" for at in range(len(parts) - 1)] if len(parts) > 2 else ["Training"]
    tables = [_table(part, owner) for part, owner in zip(parts, [*owners, "Test"])]
    if len(widths := sorted({table.shape[1] for table in tables} - {1})) > 1:
        raise FedsealError(
            f"Some one-hot labels have {widths[0]} columns and others {widths[-1]}. "
            "Encode all of them with the same list of classes."
        )
    columns = [_column(table, owner) for table, owner in zip(tables, [*owners, "Test"])]
    values, numbers = np.unique(_one_spelling(np.concatenate(columns)), return_inverse=True)
    if len(values) < 2:
        raise FedsealError("All examples have the same label. A classifier needs two classes.")
    names = [str(value) for value in values]
    counted = names == [str(number) for number in range(len(names))]
    trained, tested = (
        [names[number] for number in np.unique(part)]
        for part in np.split(numbers, [len(numbers) - len(columns[-1])])
    )
    # A few clients often hold only some classes of a whole test set, under the same numbers.
    check_test_classes(
        trained, tested, keep_unseen or (len(owners) > 1 and counted and tested == names)
    )
    if not counted:
        pairs = [f"{name} → {number}" for number, name in enumerate(names)]
        log.info("Labels are numbered in sorted order: %s", some_of(pairs, 12))
    return names, list(torch.from_numpy(numbers).split([len(column) for column in columns]))


def class_labels(labels: Any, owner: str) -> np.ndarray:
    """One party's labels as whole numbers or as names, which are not yet numbered."""
    return _column(_table(labels, owner), owner)


def check_test_classes(trained: Collection[str], tested: Collection[str], keep: bool) -> None:
    """A class that only the test set has is most often one that it spells or numbers otherwise."""
    unseen = sorted(set(tested) - set(trained))
    if not unseen:
        return
    found = f"The test set has classes that training lacks: {some_of(list(map(repr, unseen)))}."
    if keep:
        log.warning("%s No model can learn them, so they lower its accuracy.", found)
        return
    spellings = {name.casefold(): name for name in trained}
    alike = [spellings[name.casefold()] for name in unseen if name.casefold() in spellings]
    raise FedsealError(
        f"{found} Training has {some_of(list(map(repr, trained)))}. Label both alike, or set "
        f"data.unseen_classes = 'keep' if that is meant. {nearest('', alike[:1])}".rstrip()
    )


def some_of(names: Sequence[str], most: int = 6) -> str:
    """A list that is short enough for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _table(labels: Any, owner: str) -> np.ndarray:
    """A row of numbers or of text for each example."""
    if not len(labels):
        raise FedsealError(f"{owner} labels are empty. Give a label for each example.")
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "biufU":
        rows = [_plain(label, owner) for label in _unwrapped(labels)]
        if len({len(row) for row in rows}) > 1:
            raise FedsealError(
                f"{owner} labels differ in length. Store one class an example, all in one form."
            )
        labels = np.array(rows)
    if not labels.size or labels.dtype.kind not in "biufU":
        raise FedsealError(f"{owner} labels must be class numbers, names or one-hot rows.")
    return np.asarray(labels).reshape(len(labels), -1)


def _unwrapped(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic | Tensor) else value


def _plain(label: Any, owner: str) -> list[Any]:
    label = _unwrapped(label)
    if isinstance(label, list | tuple):
        return [value for item in label for value in _plain(item, owner)]
    if isinstance(label, bytes):
        return [label.decode(errors="backslashreplace")]
    if label is None or (isinstance(label, float) and np.isnan(label)):
        raise FedsealError(f"{owner} labels hold None or NaN. Leave out unlabelled examples.")
    if not isinstance(label, str | int | float):
        raise FedsealError(
            f"{owner} labels hold a {type(label).__name__}. Store class numbers, names or "
            "one-hot rows."
        )
    return [label]


def _column(table: np.ndarray, owner: str) -> np.ndarray:
    is_text = table.dtype.kind == "U"
    if table.shape[1] > 1:
        if is_text or not (np.isin(table, (0, 1)).all() and (table.sum(1) == 1).all()):
            raise FedsealError(
                f"{owner} labels have {table.shape[1]} columns and are not one-hot. Store one "
                "class an example: multi-hot and soft labels are not classes."
            )
        return table.argmax(1)
    if is_text:
        if (np.char.strip(table) == "").any():
            raise FedsealError(f"{owner} labels hold empty text. Leave out unlabelled examples.")
        return table[:, 0]
    if table.dtype.kind == "f" and not (np.isfinite(table).all() and (table % 1 == 0).all()):
        raise FedsealError(
            f"{owner} labels hold fractions or NaN. Store a whole class number an example."
        )
    return table[:, 0].astype(np.int64)


def _one_spelling(labels: np.ndarray) -> np.ndarray:
    """Names that differ only in spaces around them, or in how accents are stored, are one class."""
    if labels.dtype.kind != "U":
        return labels
    spellings, positions = np.unique(labels, return_inverse=True)
    first: dict[str, str] = {}
    merged = [
        first.setdefault(unicodedata.normalize("NFC", name.strip()), name) for name in spellings
    ]
    return np.asarray(np.array(merged)[positions])
