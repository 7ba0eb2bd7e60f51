"""Checking that disks have room before a long job, and reading files that have holes."""

import errno
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from fedseal.errors import FedsealError

_SPARE_SHARE = 0.002  # for headers, hashes and the file system's own tables


def require_room(needs: Iterable[tuple[Path, int]]) -> None:
    """Each need is a folder, which may not exist yet, and bytes. Those on one disk add up."""
    by_disk: dict[int, list[tuple[Path, Path, int]]] = defaultdict(list)
    for folder, size in needs:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        by_disk[nearest.stat().st_dev].append((folder, nearest, size))
    for own in by_disk.values():
        needed = sum(size for _, _, size in own) * (1 + _SPARE_SHARE)
        free = shutil.disk_usage(own[0][1]).free
        if needed > free:
            folders = " and ".join(dict.fromkeys(str(folder) for folder, _, size in own if size))
            raise FedsealError(
                f"The disk has too little room for {folders}: {needed / 1e6:,.1f} MB are needed, "
                f"and {free / 1e6:,.1f} MB are free. Nothing was issued. Make room, choose "
                "another disk, or issue to fewer recipients at a time."
            )


def read_unless_hole(file: BinaryIO, start: int, count: int) -> bytes:
    """Up to `count` bytes from `start` onwards, or none where a hole spans all of them."""
    try:
        if hasattr(os, "SEEK_DATA") and file.seek(start, os.SEEK_DATA) >= start + count:
            return b""
    except OSError as error:
        if error.errno == errno.ENXIO:  # the hole runs to the end
            return b""
    file.seek(start)
    return file.read(count)
