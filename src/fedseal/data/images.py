"""Image files of any depth and mode, brought to 8 bits a channel."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fedseal.data.reading import Reading
from fedseal.data.scaling import find_white
from fedseal.errors import FedsealError, first_line

JPEG_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".jpe", ".jif", ".pjpeg", ".pjp"}
_SURVEYED = 1000
_DAMAGE = (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError)
_DEEP_COLOUR = "Colour files with 16 bits a channel give only their upper 8: save them with 8."


@dataclass(frozen=True)
class ImageReader:
    """Brings each image of a folder to the same shape and scale."""

    shape: tuple[int, int, int]
    whites: Mapping[str, float]
    """The value of white for each way of storing a pixel."""

    @classmethod
    def fitted_to(
        cls, train: Mapping[str, Sequence[Path]], test: Sequence[Path], reading: Reading
    ) -> "ImageReader":
        """`train` holds the files of each client, or of the one training set, under its name."""
        trained = [path for paths in train.values() for path in paths]
        shaping = set(_spread(trained))
        ranges: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        sizes: Counter[tuple[int, int]] = Counter()
        modes = set()
        for name, paths in {**train, "the test set": test}.items():
            sampled = shaping | set(_spread(paths, 50))
            # A depth in bits is taken from the highest value, so no deep file is left out.
            for path in (path for path in paths if path in sampled or _is_deep(path)):
                image = _decode(path)
                ranges[_storage(image)][name].append(_range(image, path))
                if path in shaping:
                    sizes[image.height, image.width] += 1
                    modes.add(image.mode)
        whites = {"bytes": 255.0}
        for storage, found in ranges.items():
            # Beside deeper files, data.pixel_max is about those.
            given = None if storage == "bytes" and len(ranges) > 1 else reading.pixel_max
            parts = {name: np.stack(rows) for name, rows in found.items()}
            advice = _DEEP_COLOUR if storage == "bytes" and "RGB" in str(modes) else ""
            whites[storage] = find_white(parts, given, any_depth=True, advice=advice)
        if not any(row[1] for found in ranges.values() for rows in found.values() for row in rows):
            raise FedsealError(f"The images are all black, such as {trained[0]}. {_DEEP_COLOUR}")
        # Stored runs have three channels for floats that run to 255.
        grey = {"1", "L", "LA", *(["F"] if whites.get("floats") != 255 else [])}
        channels = 1 if all(mode in grey or mode.startswith("I") for mode in modes) else 3
        return cls((channels, *(reading.size or sizes.most_common(1)[0][0])), whites)

    def read(self, path: Path) -> Tensor:
        image = _decode(path)
        white = self.whites.get(_storage(image)) or _own_white(image, path)
        return pixels(_to_bytes(_show_drawing(image), white), self.shape)


def open_image(path: Path) -> Image.Image:
    """An upright image with 8 bits a channel, scaled by its own values."""
    image = _decode(path)
    return image if _storage(image) == "bytes" else _to_bytes(image, _own_white(image, path))


def pixels(image: Image.Image, shape: tuple[int, ...]) -> Tensor:
    channels, height, width = shape
    image = image.convert("RGBA") if image.mode == "P" else image
    fitted = image.convert("L" if channels == 1 else "RGB").resize((width, height))
    return torch.from_numpy(np.array(fitted)).view(height, width, channels).permute(2, 0, 1)


def _spread(paths: Sequence[Path], about: int = _SURVEYED) -> Sequence[Path]:
    return paths[:: 1 + len(paths) // about]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as stored:
            yield stored
    except _DAMAGE as error:
        raise FedsealError(
            f"Cannot read the image {path} ({first_line(error)}). Replace or remove it."
        ) from None


def _decode(path: Path) -> Image.Image:
    with _opened(path) as stored:
        return ImageOps.exif_transpose(stored)


def _is_deep(path: Path) -> bool:
    if path.suffix.lower() in JPEG_SUFFIXES:
        return False
    with _opened(path) as stored:  # only the header is read
        return _storage(stored) != "bytes"


def _storage(image: Image.Image) -> str:
    return {"I": "wide integers", "F": "floats"}.get(image.mode[0], "bytes")


def _range(image: Image.Image, path: Path) -> np.ndarray:
    values = np.asarray(_colours(_show_drawing(image)) if _storage(image) == "bytes" else image)
    if not np.isfinite(values).all():
        raise FedsealError(f"The image {path} holds NaN or infinite values. Fill them in.")
    return np.array([values.min(), values.max()])


def _own_white(image: Image.Image, path: Path) -> float:
    return find_white({str(path): _range(image, path)[None]}, None, any_depth=True)


def _colours(image: Image.Image) -> Image.Image:
    image = image.convert("RGBA") if image.mode == "P" else image
    return image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")


def _to_bytes(image: Image.Image, white: float) -> Image.Image:
    if white == 255 and _storage(image) != "wide integers":
        return image
    values = np.asarray(_colours(image) if _storage(image) == "bytes" else image)
    if values.dtype.kind != "f" and white >= 255:
        scaled = values * 256.0 // (white + 1)  # the upper 8 bits
    else:
        scaled = np.round(values / white * 255)
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))


def _show_drawing(image: Image.Image) -> Image.Image:
    """Transparency is dropped, unless the picture would go with it, as a canvas's strokes do."""
    if not image.has_transparency_data or _storage(image) != "bytes":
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
