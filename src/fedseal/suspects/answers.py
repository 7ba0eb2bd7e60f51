"""Asking a foreign model in batches, and collecting whatever it answers as arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.models.calls import Inputs
from fedseal.suspects.batches import count_of, first_input, rows_of

BATCH = 32
CHANGED_FORM = "The suspect's answers changed their form from one batch to the next."
Outputs = dict[str, np.ndarray]


class BatchTooLarge(CannotCheck):
    """A refusal that a smaller batch may avoid."""


class Queryable(ABC):
    """A model of which only the answers are seen."""

    batch = BATCH

    @abstractmethod
    def infer(self, inputs: Inputs) -> Any:
        """The reply to one batch: an array, or a sequence or mapping of them."""

    def fixed_batch(self) -> int | None:
        return None

    def answers(self, inputs: Inputs) -> Outputs:
        """Each output that has a row for every input, in the model's order."""
        total, fixed = count_of(inputs), self.fixed_batch()
        if fixed and fixed * first_input(inputs)[0].numel() > 1 << 28:
            raise CannotCheck(f"The suspect wants {fixed} inputs at once, which is too many.")
        replies, done = [], 0
        while done < total:
            # Even batches leave no lone input, to which a reply's form is hard to tell.
            left = total - done
            count = min(fixed, left) if fixed else math.ceil(left / math.ceil(left / self.batch))
            rows = done + torch.arange(fixed or count) % count  # a fixed batch is filled up
            try:
                reply = self.infer(rows_of(inputs, rows))
            except BatchTooLarge:
                self.batch = max(1, count // 4)
                continue
            found = dict(_by_input(_arrays(reply, len(rows)), len(rows)))
            if not found:
                raise CannotCheck(
                    f"The suspect did not answer {len(rows)} inputs with a class number or a row "
                    "of scores each."
                )
            replies.append({place: array[:count] for place, array in found.items()})
            done += count
        return _joined(replies)


def _arrays(reply: Any, count: int, name: str = "output") -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(reply, Tensor):
        plain = reply.detach().cpu()
        yield name, (plain.double() if plain.is_floating_point() else plain).numpy()
    elif isinstance(reply, Mapping):
        for part, value in reply.items():
            yield from _arrays(value, count, part if name == "output" else f"{name}.{part}")
    elif isinstance(reply, tuple | list) and _are_outputs(reply, count):
        for place, value in enumerate(reply):
            yield from _arrays(value, count, f"{name}.{place}")
    elif isinstance(reply, list) and reply and all(isinstance(row, Tensor) for row in reply):
        with suppress(RuntimeError):
            yield from _arrays(torch.stack(reply), count, name)
    elif reply is not None:
        with suppress(TypeError, ValueError, OverflowError):  # not numbers
            array = np.asarray(reply)
            yield name, array if array.dtype.kind in "iub" else array.astype(np.float64)


def _are_outputs(reply: tuple[Any, ...] | list[Any], count: int) -> bool:
    """Whether a sequence holds a model's several outputs, and not one answer for each input."""
    if isinstance(reply, tuple):
        return any(not np.isscalar(part) for part in reply)
    if len(reply) != count:
        return any(not np.isscalar(part) and not isinstance(part, list) for part in reply)
    return any(getattr(part, "ndim", 0) > 1 and len(part) == count for part in reply)


def _by_input(
    arrays: Iterator[tuple[str, np.ndarray]], count: int
) -> Iterator[tuple[tuple[str, int], np.ndarray]]:
    """Each array with the inputs in its rows, for every axis along which they might lie."""
    for name, array in arrays:
        if array.size and array.ndim <= 1 and array.size % count == 0:
            yield (name, 0), array.reshape(-1) if array.size == count else array.reshape(count, -1)
        elif array.size and array.ndim > 1:
            axes = [axis for axis, size in enumerate(array.shape) if size == count]
            is_matrix = array.size == math.prod(sorted(array.shape)[-2:])
            for axis in axes if is_matrix else axes[:1]:
                yield (name, axis), np.moveaxis(array, axis, 0)


def _joined(replies: list[dict[tuple[str, int], np.ndarray]]) -> Outputs:
    outputs: Outputs = {}
    for name, axis in replies[0]:
        with suppress(KeyError, ValueError):  # another batch rules this axis out
            rows = np.concatenate([reply[name, axis] for reply in replies])
            outputs[f"{name}, transposed" if name in outputs else name] = rows
    if not outputs:
        raise CannotCheck(CHANGED_FORM)
    return outputs
