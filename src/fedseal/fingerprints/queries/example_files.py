"""The file given as `--examples`: a batch of inputs, or prompts."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file

from fedseal.data.images import open_image, pixels
from fedseal.errors import CannotCheck, first_line
from fedseal.storage import read_bytes

MAX_BYTES = 1 << 30
_IMAGES = (".png", ".jpg", ".jpeg")


def read_examples(path: Path) -> Any:
    """Several arrays in one file are the model's keyword arguments."""
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CannotCheck(f"{path} is past the limit of {MAX_BYTES >> 30} GB. A few inputs do.")
        if suffix == ".txt":
            lines = read_bytes(path, "file of prompts").decode("utf-8-sig").splitlines()
            return [line.strip() for line in lines if line.strip()]
        if suffix in _IMAGES:
            image = open_image(path)
            channels = 1 if image.mode in ("1", "L", "I", "I;16") else 3
            return pixels(image, (channels, image.height, image.width))[None] / 255
        if suffix == ".npy":
            return np.load(path)
        if suffix not in (".npz", ".safetensors"):
            raise CannotCheck(
                f"The examples {path} must be a .npy, .npz or .safetensors file, one image, or a "
                ".txt file with a prompt on each line."
            )
        arrays: Any = dict(np.load(path)) if suffix == ".npz" else load_file(path)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, SafetensorError) as error:
        raise CannotCheck(f"Cannot read the examples {path} ({first_line(error)}).") from None
    if "input_ids" in arrays or len(arrays) != 1:
        return tuple(arrays.values()) if "arr_1" in arrays else arrays
    return next(iter(arrays.values()))
