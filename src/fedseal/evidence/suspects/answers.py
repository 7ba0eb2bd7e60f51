"""Between our images and a foreign model: fitting the input, and reading whatever comes back."""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.models.weights import logits

BATCH = 32


def needs_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise CannotCheck(
            f"This needs {module}: install fedseal with its [suspects] extra."
        ) from None


def labels_from(output: Any, count: int, classes: int) -> Tensor:
    """A class for each input, from scores or from labels alone."""
    if isinstance(output, Tensor | tuple | dict):
        output = logits(output)
    if isinstance(output, Tensor):
        output = output.detach().double().cpu().numpy()
    try:
        values = torch.from_numpy(np.array(output, dtype=np.float64)).reshape(count, -1)
    except (TypeError, ValueError, RuntimeError):
        raise CannotCheck(
            f"The suspect did not answer {count} images with a class or a row of scores each."
        ) from None
    if values.isnan().any() or not values.isfinite().any(1).all():
        raise CannotCheck("The suspect answered with NaN or infinite values.")
    if values.shape[1] == classes:
        return values.argmax(1)
    if values.shape[1] != 1 or (values != values.round()).any():
        raise CannotCheck(
            f"The suspect gives {values.shape[1]} scores an image, and the key is for a model "
            f"with {classes} classes."
        )
    return values[:, 0].long()


@dataclass(frozen=True)
class Signature:
    """What an exported model says that it takes. A size that is free is None."""

    shape: Sequence[int | None]
    dtype: Any

    def fit(self, images: Tensor) -> np.ndarray:
        layouts = [images, images.permute(0, 2, 3, 1), images.flatten(1), images.squeeze(1)]
        for layout in layouts:
            if layout.ndim == len(self.shape) and all(
                size in (None, found) for size, found in zip(self.shape[1:], layout.shape[1:])
            ):
                values = (255 * layout).round() if self.dtype == np.uint8 else layout
                return np.ascontiguousarray(values.numpy(), self.dtype)
        raise CannotCheck(
            f"The suspect takes inputs of shape {list(self.shape[1:])}, and the key's images are "
            f"{list(images.shape[1:])}."
        )

    def ask(
        self, infer: Callable[[np.ndarray], Any], images: Tensor, classes: int, most: int
    ) -> Tensor:
        """In batches; where their size is fixed, the last is filled up with repeats."""
        fixed = self.shape[0] if self.shape else None
        if fixed and fixed * math.prod(images.shape[1:]) > 1 << 28:
            raise CannotCheck(f"The suspect wants {fixed} images at once, which is too many.")
        labels = []
        for batch in images.split(fixed or most):
            full = batch[torch.arange(fixed or len(batch)) % len(batch)]
            labels.append(labels_from(infer(self.fit(full)), len(full), classes)[: len(batch)])
        return torch.cat(labels)


def declared(shape: Sequence[Any]) -> list[int | None]:
    return [size if isinstance(size, int) and size > 0 else None for size in shape]
