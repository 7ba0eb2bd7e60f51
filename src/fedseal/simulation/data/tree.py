"""A folder on disk as a tree of image files, without what systems leave beside them."""

import logging
import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedseal.errors import FedsealError
from fedseal.simulation.data.image_reader import JPEG_SUFFIXES
from fedseal.wording import some_of

log = logging.getLogger("fedseal")

_SUFFIXES = JPEG_SUFFIXES | {
    *(".png", ".apng", ".bmp", ".dib", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".tga", ".ppm", ".pgm", ".pbm", ".pnm"),
}
_UNREADABLE_IMAGES = {
    *(".heic", ".heif", ".hif", ".jxl", ".dcm", ".dicom", ".exr"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw"),
}
_SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "lost+found"}


@dataclass(frozen=True)
class Folder:
    """A folder with its own images, and the subfolders that hold any."""

    path: Path
    images: list[Path]
    children: list["Folder"]
    empty_children: list[Path]
    other_files: list[Path]

    @classmethod
    def read(cls, path: Path, above: tuple[Path, ...] = ()) -> "Folder":
        """Links are followed, except back to a folder `above`."""
        above = (*above, path.resolve())
        images: list[Path] = []
        others: list[Path] = []
        folders = []
        for entry in path.iterdir():
            if is_left_by_system(entry.name):
                continue
            if not entry.is_dir():
                (images if entry.suffix.lower() in _SUFFIXES else others).append(entry)
            elif entry.resolve() not in above:
                folders.append(cls.read(entry, above))
        folders.sort(key=lambda folder: natural(folder.name))
        empty = [folder for folder in folders if not folder.count]
        return cls(
            path,
            images,
            [folder for folder in folders if folder.count],
            [folder.path for folder in empty],
            others + [file for folder in folders for file in folder.other_files],
        )

    @property
    def name(self) -> str:
        text = os.fsencode(self.path.name).decode(errors="backslashreplace")
        # macOS stores accents decomposed, so the same name can be spelt in two ways.
        return unicodedata.normalize("NFC", text)

    @cached_property
    def count(self) -> int:
        return len(self.images) + sum(child.count for child in self.children)

    @property
    def is_nested(self) -> bool:
        """Most of its images are in subfolders."""
        return 2 * len(self.images) < self.count

    def all_images(self) -> list[Path]:
        return self.images + [image for child in self.children for image in child.all_images()]

    def require_readable(self) -> None:
        """Refuse pictures in formats that Pillow lacks, unless each has a copy beside it."""
        lost = [file for file in self.other_files if file.suffix.lower() in _UNREADABLE_IMAGES]
        copies = {image.with_suffix("") for image in self.all_images()} if lost else set()
        if lost := sorted(file for file in lost if file.with_suffix("") not in copies):
            raise FedsealError(
                f"{self.path} holds {len(lost):,} images in a format that cannot be read, such as "
                f"{lost[0]}. Convert them to PNG or JPEG, or remove them."
            )

    def report_unused(self, used: set[Path]) -> None:
        if unused := [image for image in self.all_images() if image not in used]:
            places = Counter(image.relative_to(self.path).parts[0] for image in unused)
            log.warning(
                "%s images of %s are in no class of the training or test set, and are skipped: %s.",
                f"{len(unused):,}",
                self.path,
                some_of([f"{count:,} in {place}" for place, count in places.most_common()]),
            )
        if kinds := Counter(file.suffix.lower() or "without a suffix" for file in self.other_files):
            counts = [f"{count:,} {kind}" for kind, count in kinds.most_common()]
            log.warning("Files that are not images are skipped: %s.", some_of(counts))


def is_left_by_system(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def natural(name: str) -> list[str]:
    """Orders site-2 before site-10. Only the spelling orders 01 and 1."""
    parts = [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
    return [*parts, "", name]
