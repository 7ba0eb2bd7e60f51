"""Image files of any depth and mode, brought to 8 bits a channel."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fedseal.data.scaling import find_white
from fedseal.errors import FedsealError, first_line

_DAMAGE = (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError)


def open_image(path: Path) -> Image.Image:
    """An upright image with 8 bits a channel, scaled by its own values."""
    image = decode(path)
    return image if storage_of(image) == "bytes" else to_bytes(image, own_white(image, path))


def pixels(image: Image.Image, shape: tuple[int, ...]) -> Tensor:
    channels, height, width = shape
    image = image.convert("RGBA") if image.mode == "P" else image
    fitted = image.convert("L" if channels == 1 else "RGB").resize((width, height))
    return torch.from_numpy(np.array(fitted)).view(height, width, channels).permute(2, 0, 1)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The image as Pillow opens it. A damaged file raises a `FedsealError`."""
    try:
        with Image.open(path) as stored:
            yield stored
    except _DAMAGE as error:
        raise FedsealError(
            f"Cannot read the image {path} ({first_line(error)}). Replace or remove it."
        ) from None


def decode(path: Path) -> Image.Image:
    with opened(path) as stored:
        return ImageOps.exif_transpose(stored)


def storage_of(image: Image.Image) -> str:
    """How a pixel is stored: "bytes", "wide integers" or "floats"."""
    return {"I": "wide integers", "F": "floats"}.get(image.mode[0], "bytes")


def value_range(image: Image.Image, path: Path) -> np.ndarray:
    values = np.asarray(_colours(show_drawing(image)) if storage_of(image) == "bytes" else image)
    if not np.isfinite(values).all():
        raise FedsealError(f"The image {path} holds NaN or infinite values. Fill them in.")
    return np.array([values.min(), values.max()])


def own_white(image: Image.Image, path: Path) -> float:
    """The value of white, judged by this image alone."""
    return find_white({str(path): value_range(image, path)[None]}, None, any_depth=True)


def _colours(image: Image.Image) -> Image.Image:
    image = image.convert("RGBA") if image.mode == "P" else image
    return image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")


def to_bytes(image: Image.Image, white: float) -> Image.Image:
    if white == 255 and storage_of(image) != "wide integers":
        return image
    values = np.asarray(_colours(image) if storage_of(image) == "bytes" else image)
    if values.dtype.kind != "f" and white >= 255:
        scaled = values * 256.0 // (white + 1)  # the upper 8 bits
    else:
        scaled = np.round(values / white * 255)
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))


def show_drawing(image: Image.Image) -> Image.Image:
    """Transparency is dropped, unless the picture would go with it, as a canvas's strokes do."""
    if not image.has_transparency_data or storage_of(image) != "bytes":
        return image
    layers = image.convert("RGBA")
    alpha, grey = np.asarray(layers.getchannel("A")), np.asarray(layers.convert("L"), np.int16)
    if alpha.std() <= 2 * grey.std():
        return image
    hidden = np.median(grey[alpha == alpha.min()])
    if alpha[abs(grey - hidden) <= 4].sum() <= alpha.sum() / 2:
        return image
    paper = Image.new("RGBA", image.size, "white" if hidden < 128 else "black")
    return Image.alpha_composite(paper, layers).convert("RGB")
