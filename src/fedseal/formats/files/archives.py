"""Limits on zip and tar archives, whose libraries believe the sizes that a file states."""

import io
import tarfile
from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

from fedseal.errors import CannotCheck

_MAX_EXPANSION = 200
_MAX_DIRECTORY_BYTES = 32 << 20
_MAX_TAR_HEADER_BYTES = 1 << 20


def require_modest_expansion(path: Path, expanded: int) -> None:
    if expanded > max(_MAX_EXPANSION * path.stat().st_size, 64 << 20):
        raise CannotCheck(f"{path} expands to {expanded >> 20} MB, which no weights do.")


def zip_members(path: Path) -> list[ZipInfo]:
    with _ShortReads(io.FileIO(path)) as file, ZipFile(file) as archive:
        return archive.infolist()


class _ShortReads(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        if size and size > _MAX_DIRECTORY_BYTES:
            raise ValueError(f"its list of members has over {_MAX_DIRECTORY_BYTES >> 20} MB")
        return super().read(size)


class ModestTarInfo(tarfile.TarInfo):
    """A long name or an extended header is read whole, so its size is checked first."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:  # tarfile's hook for subclasses
        if not self.isfile() and self.size > _MAX_TAR_HEADER_BYTES:
            raise ValueError(f"a header has over {_MAX_TAR_HEADER_BYTES >> 20} MB")
        return super()._proc_member(archive)  # type: ignore[misc]
