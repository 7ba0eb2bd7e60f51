"""Image folders: one folder a class, perhaps under train/ and test/, or under each client's."""

import re
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fedseal.data.examples import Corpus, Examples, from_tensors
from fedseal.errors import FedsealError, first_line

Listing = list[tuple[Path, str]]
"""Image files, each with the name of its class."""

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_TEST_FOLDERS = ("test", "val", "valid", "validation")
_IN_MEMORY_BYTES = 2 << 30
_HELD_OUT = 6


def read_image_folder(
    root: Path, size: tuple[int, int] | None, by_client: bool, device: str = "cpu"
) -> Corpus:
    groups, test = _listings(root, by_client)
    if not all(groups) or not groups:
        layout = "CLIENT/CLASS/image.png" if by_client else "[train/]CLASS/image.png"
        raise FedsealError(f"{root} holds no IDX files, CIFAR batches or images as {layout}.")
    if not test:
        test = [item for group in groups for item in group[_HELD_OUT - 1 :: _HELD_OUT]]
        held_out = set(test)
        groups = [[item for item in group if item not in held_out] for group in groups]
    train = [item for group in groups for item in group]
    names = sorted({name for _, name in train + test}, key=_natural)
    if len(names) < 2 or not test:
        raise FedsealError(f"{root} needs two classes and {_HELD_OUT} images at least.")
    shape = _common_shape([path for path, _ in train], size)
    train_examples, test_examples = (
        _examples(part, names, shape, device) for part in (train, test)
    )
    owners = list(torch.arange(len(train)).split([len(group) for group in groups]))
    lossy = any(path.suffix.lower() in (".jpg", ".jpeg") for path, _ in train)
    return Corpus(train_examples, test_examples, names, owners if by_client else None, lossy)


def _listings(root: Path, by_client: bool) -> tuple[list[Listing], Listing]:
    folders = {folder.name.lower(): folder for folder in _subfolders(root)}
    annotations = root / "val" / "val_annotations.txt"
    if annotations.is_file():  # Tiny ImageNet, whose test/ has no labels
        rows = [line.split() for line in annotations.read_text().splitlines() if line.strip()]
        test = [(root / "val" / "images" / row[0], row[1]) for row in rows]
        return [_by_class(root / "train")], test
    tests = [folders[name] for name in _TEST_FOLDERS if name in folders]
    if by_client:
        groups = [_by_class(folder) for folder in folders.values() if folder not in tests]
    elif "train" in folders:
        groups = [_by_class(folders["train"])]
    else:
        return [_by_class(root)], []
    return groups, next(filter(None, map(_by_class, tests)), [])


def _natural(name: str) -> list[str]:
    """Orders site-2 before site-10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _subfolders(folder: Path) -> list[Path]:
    found = [path for path in folder.iterdir() if path.is_dir() and not _hidden(path.name)]
    return sorted(found, key=lambda path: _natural(unicodedata.normalize("NFC", path.name)))


def _by_class(folder: Path) -> Listing:
    # macOS stores accents decomposed, so the same class can be spelt in two ways.
    return [
        (path, unicodedata.normalize("NFC", class_folder.name))
        for class_folder in _subfolders(folder)
        for path in sorted(class_folder.rglob("*"))
        if path.suffix.lower() in _SUFFIXES
        and not any(map(_hidden, path.parts[len(class_folder.parts) :]))
    ]


def open_image(path: Path) -> Image.Image:
    """An upright image with 8 bits a channel."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FedsealError(
            f"Cannot read the image {path} ({first_line(error)}). Replace or remove it."
        ) from None
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image


def pixels(image: Image.Image, shape: tuple[int, ...]) -> Tensor:
    channels, height, width = shape
    image = image.convert("RGBA") if image.mode == "P" else image
    fitted = image.convert("L" if channels == 1 else "RGB").resize((width, height))
    return torch.from_numpy(np.array(fitted)).view(height, width, channels).permute(2, 0, 1)


def _common_shape(paths: list[Path], size: tuple[int, int] | None) -> tuple[int, int, int]:
    sizes: Counter[tuple[int, int]] = Counter()
    channels = 1
    for image in map(open_image, paths[:: 1 + len(paths) // 1000]):
        sizes[image.height, image.width] += 1
        channels = channels if image.mode in ("1", "L", "LA") else 3
    return (channels, *(size or sizes.most_common(1)[0][0]))


def _examples(listing: Listing, names: list[str], shape: tuple[int, ...], device: str) -> Examples:
    numbers = {name: number for number, name in enumerate(names)}
    labels = torch.tensor([numbers[name] for _, name in listing])

    def read(positions: Tensor) -> Tensor:
        return torch.stack([pixels(open_image(listing[at][0]), shape) for at in positions.tolist()])

    if len(listing) * np.prod(shape) > _IN_MEMORY_BYTES:
        return Examples(labels, lambda positions: read(positions) / 255, in_memory=False)
    return from_tensors(read(torch.arange(len(listing))).to(device), labels)
