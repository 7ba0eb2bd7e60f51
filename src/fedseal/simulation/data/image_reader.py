"""One shape and one scale for all the images of a folder, found from a sample of them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from fedseal.data.images import (
    decode,
    opened,
    own_white,
    pixels,
    show_drawing,
    storage_of,
    to_bytes,
    value_range,
)
from fedseal.data.scaling import find_white
from fedseal.errors import FedsealError
from fedseal.simulation.data.reading import Reading

JPEG_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".jpe", ".jif", ".pjpeg", ".pjp"}
_SURVEYED = 1000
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
                image = decode(path)
                ranges[storage_of(image)][name].append(value_range(image, path))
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
        image = decode(path)
        white = self.whites.get(storage_of(image)) or own_white(image, path)
        return pixels(to_bytes(show_drawing(image), white), self.shape)


def _spread(paths: Sequence[Path], about: int = _SURVEYED) -> Sequence[Path]:
    return paths[:: 1 + len(paths) // about]


def _is_deep(path: Path) -> bool:
    if path.suffix.lower() in JPEG_SUFFIXES:
        return False
    with opened(path) as stored:  # only the header is read
        return storage_of(stored) != "bytes"
