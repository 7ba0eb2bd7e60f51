"""Labels as people store them, brought to one class for each example."""

from typing import Any

import numpy as np
from torch import Tensor

from fedseal.errors import FedsealError


def class_labels(labels: Any, owner: str) -> np.ndarray:
    """One party's labels as whole numbers or as names, which are not yet numbered."""
    return class_column(label_table(labels, owner), owner)


def label_table(labels: Any, owner: str) -> np.ndarray:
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


def class_column(table: np.ndarray, owner: str) -> np.ndarray:
    """The class that each row of a `label_table` stands for."""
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
    if table.dtype.kind == "f" and not (
        (abs(table) < np.float64(2**63)).all() and (table % 1 == 0).all()
    ):
        raise FedsealError(
            f"{owner} labels hold fractions or NaN. Store a whole class number an example."
        )
    return table[:, 0].astype(np.int64)
