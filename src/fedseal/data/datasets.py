"""Examples from a user's map-style data sets. Only their class labels are kept in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import Subset, TensorDataset

from fedseal.data.examples import Examples, as_input, rows_at_once
from fedseal.data.labels import class_labels
from fedseal.data.rows import (
    Collate,
    Convert,
    RaggedRows,
    UnmatchedRows,
    as_given,
    collated,
    forward_of,
)
from fedseal.data.scaling import white_of_bytes
from fedseal.errors import FedsealError, first_line
from fedseal.randomness import seeded

_ROWS_AT_ONCE = 64
_OWN_LOSS = "For targets that are not classes, or several crops a row, pass your own loss."


class DatasetReader:
    """Fetches batches from one data set, and names it in errors."""

    def __init__(
        self,
        dataset: Any,
        what: str,
        collate_fn: Collate | None,
        any_targets: bool,
        model: nn.Module | None = None,
    ) -> None:
        self._dataset, self._what, self._forward = dataset, what, forward_of(model)
        self._collate_fn, self._any_targets = collate_fn, any_targets
        with self._explained():
            self.size = len(dataset)
        if not self.size:
            raise FedsealError(f"{what} is empty.")
        self._rows = torch.arange(self.size)
        while type(dataset) is Subset:
            self._rows, dataset = torch.as_tensor(dataset.indices)[self._rows], dataset.dataset
        is_table = type(dataset) is TensorDataset and len(dataset.tensors) == 2 and not collate_fn
        self._table = dataset.tensors if is_table else None
        # Any other class, and a collate_fn, may draw random numbers or be unsafe in threads.
        self.in_memory = not collate_fn and type(dataset) in (TensorDataset, list, tuple)
        self.highest_byte = 0
        """Known once `labels` has read every row."""
        self.white = 255
        """What bytes are divided by."""

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RaggedRows:
            raise FedsealError(
                f"{self._what} gives rows of several shapes. Resize or pad them, or pass a "
                "collate_fn that does."
            ) from None
        except UnmatchedRows as error:
            raise FedsealError(f"{self._what} {error}") from None
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            raise FedsealError(
                f"{self._what} must have a length and give (input, target) pairs or dicts by "
                f"index ({first_line(error)}). For PIL images add torchvision's ToTensor()."
            ) from error

    def pairs(self, positions: Tensor) -> tuple[Any, Any]:
        return self._pairs(positions, partial(as_input, white=self.white))

    def _pairs(self, positions: Tensor, convert: Convert) -> tuple[Any, Any]:
        if self._table:
            inputs, targets = (column[self._rows[positions]] for column in self._table)
            return convert(inputs), as_given(targets)
        with self._explained():
            rows = [self._dataset[at] for at in positions.tolist()]
            return collated(rows, self._collate_fn, self._any_targets, convert, self._forward)

    def _noting_bytes(self, values: Tensor) -> Tensor:
        if values.dtype == torch.uint8:
            self.highest_byte = max(self.highest_byte, int(values.max()))
        return as_input(values)

    def labels(self) -> np.ndarray | None:
        """Checks every row. None where the targets are not one class for each row."""
        found: list[list[Any] | None] = []
        highest = 0.0
        with seeded(0, "labels"):
            at_once = rows_at_once(self.pairs(torch.tensor([0, 0]))[0], _ROWS_AT_ONCE)
            for positions in torch.arange(self.size).split(at_once):
                inputs, targets = self._pairs(positions, self._noting_bytes)
                self._require_numbers(inputs, positions)
                if self._any_targets:
                    self._require_targets(targets, positions)
                if isinstance(inputs, Tensor) and inputs.is_floating_point():
                    highest = max(highest, float(inputs.max()))
                found.append(self._labels_in(targets, len(positions)))
        if not self.highest_byte and highest == float(as_input(torch.ones((), dtype=torch.uint8))):
            raise FedsealError(
                f"{self._what} has inputs that reach only 1/255, as bytes of 0 and 1 do after "
                "ToTensor(), and would be nearly black. Give them as floats of 0 and 1."
            )
        if any(part is None for part in found):
            return None
        try:
            return class_labels([label for part in found for label in part or ()], "Its")
        except FedsealError as error:
            raise FedsealError(f"{self._what} cannot be read. {error} {_OWN_LOSS}") from None

    def _require_numbers(self, inputs: Any, positions: Tensor) -> None:
        is_single = isinstance(inputs, Tensor)  # among several, a mask may hold minus infinity
        for tensor in tree_leaves(inputs):
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                broken = ~tensor.isfinite() if is_single else tensor.isnan()
                if broken.any():
                    row = positions[int(broken.nonzero()[0, 0]) * len(positions) // len(broken)]
                    raise FedsealError(
                        f"{self._what} has a NaN or infinite input in row {row}. "
                        "Fill in or drop such values."
                    )

    def _require_targets(self, targets: Any, positions: Tensor) -> None:
        """A loss may mask some of a row's targets, but a row with none would make it NaN."""
        if isinstance(targets, Tensor) and targets.shape[:1] == positions.shape and targets.numel():
            missing = targets.isnan().reshape(len(positions), -1).all(1).cpu()
            if missing.any():
                raise FedsealError(
                    f"{self._what} has a NaN target in row {positions[missing][0]}. "
                    "Leave out such rows."
                )

    def _labels_in(self, targets: Any, count: int) -> list[Any] | None:
        if isinstance(targets, list | tuple) and all(isinstance(t, str | bytes) for t in targets):
            return list(targets)
        is_tensor = isinstance(targets, Tensor)
        if self._any_targets:
            is_class = is_tensor and targets.dtype == torch.long and targets.shape == (count,)
            return targets.tolist() if is_class else None
        if not is_tensor or targets.shape[:1] != (count,):
            raise FedsealError(f"{self._what} does not give one label for each row. {_OWN_LOSS}")
        return list(targets.tolist())


def examples_from(pairs: Any, size: int, labels: Tensor | None, in_memory: bool) -> Examples:
    """`pairs` fetches a batch. `labels` is None where the targets are not class numbers."""

    def fetch(positions: Tensor) -> Any:
        return pairs(positions)[0]

    if labels is None:
        return Examples(torch.zeros(size, dtype=torch.long), fetch, in_memory, pairs)
    return Examples(labels, fetch, in_memory)


def from_dataset(
    dataset: Any,
    what: str = "The data set",
    *,
    collate_fn: Collate | None = None,
    any_targets: bool = False,
    model: nn.Module | None = None,
) -> Examples:
    """One party's data, with its class numbers as they are.

    With `any_targets`, which is for a user's or a model's own loss, they need not be classes.
    """
    reader = DatasetReader(dataset, what, collate_fn, any_targets, model)
    labels = reader.labels()
    reader.white = white_of_bytes({what: reader.highest_byte})
    if labels is not None and labels.dtype.kind == "U":
        raise FedsealError(
            f"{what} has text labels, which parties that hold different classes would number "
            "differently. Give class numbers that all of them agree on."
        )
    numbers = None if labels is None else torch.from_numpy(labels)
    return examples_from(reader.pairs, reader.size, numbers, reader.in_memory)


def probe_of(
    dataset: Any, collate_fn: Collate | None = None, model: nn.Module | None = None
) -> Any:
    """A batch of a data set's first input, without a pass over its labels."""
    with seeded(0, "probe"):
        reader = DatasetReader(dataset, "The data set", collate_fn, any_targets=False, model=model)
        return reader.pairs(torch.tensor([0, 0]))[0]
