"""Arrays as people store them, brought to one layout: NCHW inputs and classes counted from 0."""

from typing import Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fedseal.data.examples import Corpus, from_tensors
from fedseal.data.labels import number_classes as number_classes
from fedseal.errors import FedsealError
from fedseal.settings import Settings

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""Training inputs and labels, then test inputs and labels."""


class Reading(Settings):
    """How to take the inputs of a source."""

    kind: Literal["auto", "features"] = "auto"
    size: tuple[PositiveInt, PositiveInt] | None = None


def corpus_from_arrays(arrays: Arrays, reading: Reading, device: str = "cpu") -> Corpus:
    x_train, y_train, x_test, y_test = arrays
    for part, inputs, labels in (("train", x_train, y_train), ("test", x_test, y_test)):
        if inputs.ndim < 2 or labels.ndim < 1 or not 0 < len(inputs) == len(labels):
            raise FedsealError(
                f"x_{part} has shape {inputs.shape} and y_{part} has shape {labels.shape}. "
                "Each needs one row for every example."
            )
        if inputs.dtype.kind not in "biuf" or not np.isfinite(inputs).all():
            raise FedsealError(f"x_{part} holds text, NaN or infinite values. Store numbers.")
    if x_train.shape[1:] != x_test.shape[1:]:
        raise FedsealError(
            f"Training inputs have shape {x_train.shape[1:]} and test inputs {x_test.shape[1:]}. "
            "Store both alike."
        )
    names, (train_labels, test_labels) = number_classes([y_train, y_test])
    is_image = x_train.ndim > 2 and reading.kind == "auto"
    train, test = (
        (_images(inputs, reading.size) if is_image else _features(inputs)).to(device)
        for inputs in (x_train, x_test)
    )
    return Corpus(from_tensors(train, train_labels), from_tensors(test, test_labels), names)


def _features(inputs: np.ndarray) -> Tensor:
    if inputs.dtype == np.uint8:
        return torch.tensor(inputs)
    return torch.from_numpy(inputs.astype(np.int64 if inputs.dtype.kind in "iu" else np.float32))


def _images(inputs: np.ndarray, size: tuple[int, int] | None) -> Tensor:
    remedy = "For inputs that are not images set data.kind = 'features'."
    if inputs.ndim == 3:
        inputs = inputs[:, None]
    elif inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1]:
        inputs = inputs.transpose(0, 3, 1, 2)
    elif inputs.ndim != 4:
        raise FedsealError(f"Inputs of shape {inputs.shape[1:]} are not images. {remedy}")
    low, high = float(inputs.min()), float(inputs.max())
    # Resampling can push a float image a little out of [0, 1].
    if inputs.dtype.kind in "fb" and low > -0.2 and high < 1.2:
        images = torch.from_numpy(inputs.astype(np.float32)).clamp(0, 1)
    elif low < 0 or high > 255:
        raise FedsealError(
            f"Pixels run from {low:.3g} to {high:.3g}. Store them in [0, 1] or [0, 255], and "
            f"normalise with data.mean and data.std. {remedy}"
        )
    elif inputs.dtype.kind == "f":
        images = torch.from_numpy(inputs.astype(np.float32)) / 255
    else:
        images = torch.from_numpy(inputs.astype(np.uint8))
    if size is not None:
        images = F.interpolate(images, size, mode="bilinear", antialias=True)
    return images.contiguous()
