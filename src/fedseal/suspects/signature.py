"""Fitting our inputs to what an exported or served model says that it takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.models.calls import Inputs
from fedseal.suspects.batches import first_input

_FILLED_IN = {"attention_mask": torch.ones_like, "token_type_ids": torch.zeros_like}


@dataclass(frozen=True)
class DeclaredInput:
    """One input of a model. A size that is free is None."""

    name: str
    shape: Sequence[int | None]
    dtype: Any

    def fit(self, given: Tensor) -> np.ndarray:
        layouts = [given]
        if given.ndim == 4:
            layouts += [given.permute(0, 2, 3, 1), given.flatten(1), given.squeeze(1)]
        for layout in layouts:
            if not self.shape or (
                layout.ndim == len(self.shape)
                and all(size in (None, n) for size, n in zip(self.shape[1:], layout.shape[1:]))
            ):
                if self.dtype == np.uint8 and given.is_floating_point():
                    layout = (255 * layout).round().clamp(0, 255)
                return np.ascontiguousarray(layout.detach().cpu().numpy(), self.dtype)
        raise CannotCheck(
            f"The suspect takes inputs of shape {list(self.shape[1:])}, and ours are "
            f"{list(given.shape[1:])}."
        )


def declared_shape(shape: Sequence[Any]) -> list[int | None]:
    return [size if isinstance(size, int) and size > 0 else None for size in shape]


def fixed_batch_of(declared: Sequence[DeclaredInput]) -> int | None:
    return declared[0].shape[0] if declared and declared[0].shape else None


def fit_inputs(declared: Sequence[DeclaredInput], inputs: Inputs) -> dict[str, np.ndarray]:
    """By name where the inputs have names that the model knows, and otherwise in order."""
    names = [wanted.name for wanted in declared]
    if isinstance(inputs, Mapping) and inputs.keys() & set(names):
        given = dict(inputs)
    elif isinstance(inputs, Mapping):
        given = dict(zip(names, inputs.values()))
    else:
        given = dict(zip(names, [inputs] if isinstance(inputs, Tensor) else inputs))
    for name in [name for name in names if name not in given]:
        if name not in _FILLED_IN:
            raise CannotCheck(f"The suspect takes {len(names)} inputs, and we have no {name}.")
        given[name] = _FILLED_IN[name](first_input(inputs))
    return {wanted.name: wanted.fit(given[wanted.name]) for wanted in declared}
