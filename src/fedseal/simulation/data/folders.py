"""Image folders: one folder a class, perhaps under train/ and test/, or under each client's."""

import math
from pathlib import Path

import torch
from torch import Tensor

from fedseal.data.examples import Examples, from_tensors
from fedseal.errors import FedsealError
from fedseal.simulation.data.classes import (
    check_common_classes,
    check_spellings,
    check_test_classes,
    one_spelling,
)
from fedseal.simulation.data.corpus import Corpus
from fedseal.simulation.data.image_reader import JPEG_SUFFIXES, ImageReader
from fedseal.simulation.data.layouts import Listing, find_images, require_nothing_forgotten
from fedseal.simulation.data.reading import Reading
from fedseal.simulation.data.tree import Folder, natural
from fedseal.storage import read_bytes

_IN_MEMORY_BYTES = 2 << 30
_MAX_ANNOTATION_BYTES = 64 << 20
_HELD_OUT = 6


def read_image_folder(path: Path, reading: Reading, by_client: bool, device: str = "cpu") -> Corpus:
    groups, test = _listings(path, reading, by_client)
    spelling = one_spelling([name for part in (*groups.values(), test) for _, name in part])
    classes = [{spelling[name] for _, name in part} for part in (*groups.values(), test)]
    keep = reading.unseen_classes == "keep"
    check_test_classes(sorted(set().union(*classes[:-1]), key=natural), classes[-1], keep)
    check_spellings(classes, keep)
    # A client's own test images do not show that its classes are other than the others'.
    clients = set(map(Path, groups))
    common = {spelling[name] for file, name in test if clients.isdisjoint(file.parents)}
    check_common_classes(dict(zip(groups, classes)), common, keep)
    if not test:
        test = [item for group in groups.values() for item in group[_HELD_OUT - 1 :: _HELD_OUT]]
        held_out = set(test)
        groups = {name: [i for i in group if i not in held_out] for name, group in groups.items()}
    names = sorted(set(spelling.values()), key=natural)
    if len(names) < 2 or not test:
        raise FedsealError(f"{path} needs two classes and {_HELD_OUT} images at least.")
    files = {name: [file for file, _ in group] for name, group in groups.items()}
    reader = ImageReader.fitted_to(files, [file for file, _ in test], reading)
    positions = {name: number for number, name in enumerate(names)}
    numbers = {spelt: positions[name] for spelt, name in spelling.items()}
    train = [item for group in groups.values() for item in group]
    owners = list(torch.arange(len(train)).split([len(group) for group in groups.values()]))
    return Corpus(
        _examples(train, numbers, reader, device),
        _examples(test, numbers, reader, device),
        names,
        owners if by_client else None,
        recompressed=any(file.suffix.lower() in JPEG_SUFFIXES for file, _ in train),
    )


def _listings(path: Path, reading: Reading, by_client: bool) -> tuple[dict[str, Listing], Listing]:
    merge, annotations = reading.subfolders == "merge", path / "val" / "val_annotations.txt"
    # In Tiny ImageNet as it unzips, a file labels val/images, and test/ has no labels.
    is_annotated = annotations.is_file() and any(path.glob("val/images/*"))
    root = Folder.read(path / "train" if is_annotated else path)
    root.require_readable()
    groups, test = find_images(root, by_client and not is_annotated, merge)
    if not groups or not all(groups.values()):
        layout = "CLIENT/CLASS/image.png" if by_client else "[train/]CLASS/image.png"
        empty = next((name for name, group in groups.items() if not group), path)
        files = sorted(path.glob("*.npz"))
        raise FedsealError(
            f"No IDX files, CIFAR batches or images as {layout} were found in {empty}."
            + (f" Did you mean data.source = '{files[0]}'?" if files else "")
        )
    if is_annotated:
        return groups, _annotated(annotations)
    used = {file for part in (*groups.values(), test) for file, _ in part}
    require_nothing_forgotten(root, used)
    root.report_unused(used)
    return groups, test


def _annotated(path: Path) -> Listing:
    text = read_bytes(path, "list of labels", _MAX_ANNOTATION_BYTES).decode("utf-8-sig", "replace")
    listing = []
    for number, line in enumerate(text.splitlines(), 1):
        if words := line.replace('"', "").split():
            if len(words) < 2 or not (image := path.parent / "images" / words[0]).is_file():
                raise FedsealError(
                    f"Line {number} of {path} is {line[:60]!r}. Each line must be UTF-8 text with "
                    "the name of a file in images/, a tab and its class."
                )
            listing.append((image, words[1]))
    if not listing:
        raise FedsealError(f"{path} is empty. Restore it from the data set's archive.")
    return listing


def _examples(
    listing: Listing, numbers: dict[str, int], reader: ImageReader, device: str
) -> Examples:
    labels = torch.tensor([numbers[name] for _, name in listing])

    def read(positions: Tensor) -> Tensor:
        return torch.stack([reader.read(listing[at][0]) for at in positions.tolist()])

    if len(listing) * math.prod(reader.shape) > _IN_MEMORY_BYTES:
        return Examples(labels, lambda positions: read(positions) / 255, in_memory=False)
    return from_tensors(read(torch.arange(len(listing))).to(device), labels)
