"""A file that is read by ranges of bytes, so that one reader serves a disk and a server alike."""

from pathlib import Path
from typing import Protocol

from fedseal.errors import CannotCheck
from fedseal.formats.stored_model import cannot_read


class RangedFile(Protocol):
    """Each read of a remote file may cost a request, so a reader asks for few, long ranges."""

    name: str
    """What messages call it."""
    size: int

    def read(self, start: int, length: int) -> bytes:
        """Returns exactly those bytes, or raises `CannotCheck`."""


def require_within(file: RangedFile, start: int, length: int) -> None:
    if min(start, length) < 0 or start + length > file.size:
        raise CannotCheck(f"{file.name} is truncated or damaged: it ends before its content does.")


class LocalFile:
    """A `RangedFile` on this machine."""

    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        try:
            self.size = path.stat().st_size
        except OSError as error:
            raise cannot_read(path, error) from None

    def read(self, start: int, length: int) -> bytes:
        require_within(self, start, length)
        try:
            with self._path.open("rb") as file:
                file.seek(start)
                content = file.read(length)
        except OSError as error:
            raise cannot_read(self._path, error) from None
        if len(content) < length:
            raise CannotCheck(f"{self.name} was cut short while it was read.")
        return content
