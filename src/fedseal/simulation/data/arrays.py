"""Arrays as people store them, brought to one layout: NCHW inputs and classes counted from 0."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.data.examples import from_tensors
from fedseal.data.scaling import find_white, white_of_bytes
from fedseal.errors import FedsealError
from fedseal.simulation.data.classes import number_classes
from fedseal.simulation.data.corpus import Corpus
from fedseal.simulation.data.reading import Reading

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""Training inputs and labels, then test inputs and labels."""

_NOT_IMAGES = "For inputs that are not images set data.kind = 'features'."
_MAX_RESIZED_BYTES = 32 << 30


def corpus_from_arrays(arrays: Arrays, reading: Reading, device: str = "cpu") -> Corpus:
    x_train, y_train, x_test, y_test = arrays
    check_shapes(*(array.shape for array in arrays))
    names, labels = number_classes([y_train, y_test], reading.unseen_classes == "keep")
    parts = {"x_train": _numbers(x_train, "x_train"), "x_test": _numbers(x_test, "x_test")}
    is_image = x_train.ndim > 2 and reading.kind == "auto"
    inputs = _images(parts, reading) if is_image else _features(parts, reading)
    train, test = (from_tensors(part.to(device), known) for part, known in zip(inputs, labels))
    return Corpus(train, test, names)


def check_shapes(*shapes: tuple[int, ...]) -> None:
    """The shapes of `Arrays`, which a file's headers give before it is read."""
    for part, (inputs, labels) in (("train", shapes[:2]), ("test", shapes[2:])):
        if len(inputs) < 2 or 0 in inputs or inputs[:1] != labels[:1]:
            raise FedsealError(
                f"x_{part} has shape {inputs} and y_{part} has shape {labels}. "
                "Each needs one row for every example."
            )
    if shapes[0][1:] != shapes[2][1:]:
        raise FedsealError(
            f"Training inputs have shape {shapes[0][1:]} and test inputs {shapes[2][1:]}. "
            "Store both alike."
        )


def _numbers(inputs: np.ndarray, name: str) -> np.ndarray:
    """Whole numbers as they are, and all others as float32."""
    if inputs.dtype.kind in "iu":
        return inputs
    if inputs.dtype.kind in "bf":
        with np.errstate(over="ignore"):
            inputs = inputs.astype(np.float32)
        if np.isfinite(inputs).all():
            return inputs
    raise FedsealError(
        f"{name} holds text, objects, NaN or infinite values. Store numbers that fit float32."
    )


def _features(parts: dict[str, np.ndarray], reading: Reading) -> list[Tensor]:
    if reading.size:
        raise FedsealError(
            "data.size resizes images, and these inputs are read as features. Remove it, or store "
            "images as N×H×W or N×C×H×W and leave data.kind at 'auto'."
        )
    if reading.pixel_max:
        white = find_white(_ranges(parts), reading.pixel_max, any_depth=False)
        return [_divided(part, white) for part in parts.values()]
    highest = {name: int(part.max()) for name, part in parts.items() if part.dtype == np.uint8}
    scaled = list(highest) if white_of_bytes(highest) == 255 else []
    for name, part in parts.items():
        if scaled and part.dtype != np.uint8 and part.max() > 2:
            raise FedsealError(
                f"{scaled[0]} holds bytes, which are divided by 255, and {name} holds numbers up "
                f"to {part.max():.5g}, which are not. Store both with one dtype."
            )
    are_ids = all(part.dtype.kind in "iu" and part.dtype != np.uint8 for part in parts.values())
    other = np.int64 if are_ids else np.float32
    return [
        torch.from_numpy(part.astype(np.uint8 if scaled and part.dtype == np.uint8 else other))
        for part in parts.values()
    ]


def _images(parts: dict[str, np.ndarray], reading: Reading) -> list[Tensor]:
    parts = {name: _channels_first(part, reading.channels) for name, part in parts.items()}
    ranges = _ranges(parts)
    images = []
    for name, part in parts.items():
        # Floats show by themselves whether they run to 1 or to 255. A depth in bits does not.
        is_alike = part.dtype.kind != "f" and len({p.dtype for p in parts.values()}) == 1
        shared = ranges if is_alike else {name: ranges[name]}
        is_deep = part.dtype.kind == "u" and part.itemsize == 2
        white = find_white(shared, reading.pixel_max, is_deep, _NOT_IMAGES)
        if white == 255 and part.dtype.kind != "f":
            images.append(
                torch.from_numpy(part.clip(0, min(255, int(part.max()))).astype(np.uint8))
            )
        else:
            images.append(_divided(part, white))
    return [_resized(part, reading.size).contiguous() for part in images]


def _ranges(parts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    ranges = {}
    for name, part in parts.items():
        axes = tuple(range(1, part.ndim))
        ranges[name] = np.stack([part.min(axes), part.max(axes)], 1)
    return ranges


def _divided(inputs: np.ndarray, white: float) -> Tensor:
    return torch.from_numpy(inputs.astype(np.float32)).div_(white).clamp_(0, 1)


def _resized(images: Tensor, size: tuple[int, int] | None) -> Tensor:
    if size is None:
        return images
    needed = images[:, :, 0, 0].numel() * images.element_size() * size[0] * size[1]
    if needed > _MAX_RESIZED_BYTES:
        raise FedsealError(
            f"At data.size = {list(size)} the images need {needed >> 30:,} GB, and the limit is "
            f"{_MAX_RESIZED_BYTES >> 30} GB. Choose a smaller size, or use an image folder."
        )
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def _channels_first(inputs: np.ndarray, channels: str) -> np.ndarray:
    if inputs.ndim == 3:
        return inputs[:, None]
    if inputs.ndim != 4:
        raise FedsealError(f"Inputs of shape {inputs.shape[1:]} are not images. {_NOT_IMAGES}")
    if channels == "auto":
        channels = _channel_axis(*inputs.shape[1:])
    return inputs.transpose(0, 3, 1, 2) if channels == "last" else inputs


def _channel_axis(first: int, middle: int, last: int) -> str:
    """Images are mostly square, and have far fewer channels than rows or columns."""
    if last <= 4 < first or first == middle > last:
        return "last"
    if first <= 4 or first != middle == last or 2 * first <= min(middle, last):
        return "first"
    if 2 * last <= min(first, middle):
        return "last"
    raise FedsealError(
        f"Images of shape {(first, middle, last)} may have {first} channels or {last}. "
        f"Set data.channels to 'first' or 'last'. {_NOT_IMAGES}"
    )
