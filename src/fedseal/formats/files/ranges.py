"""A file that is read by ranges of bytes, so that one reader serves a disk and a server alike."""

import threading
import weakref
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from fedseal.errors import CannotCheck, FedsealError
from fedseal.formats.lazy_weights import ReadRange
from fedseal.formats.stored_model import cannot_read

_MOST_BYTES_AT_ONCE = 16 << 20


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
            content = self._read(start, length)
        except OSError as error:
            raise cannot_read(self._path, error) from None
        if len(content) < length:
            raise CannotCheck(f"{self.name} was cut short while it was read.")
        return content

    def _read(self, start: int, length: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(start)
            return file.read(length)


class UnchangingFile(LocalFile):
    """It is refused once it has changed, since what was hashed must be what is copied."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._state = self._current_state()

    def _current_state(self) -> tuple[int, int, int]:
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _read(self, start: int, length: int) -> bytes:
        content = super()._read(start, length)
        if self._current_state() != self._state:
            raise FedsealError(f"{self.name} changed while it was read. Try again.")
        return content


class OpenFile(LocalFile):
    """It stays open, so what is read from it outlasts the file's deletion or replacement."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file, self._lock = path.open("rb"), threading.Lock()
        weakref.finalize(self, self._file.close)

    def _read(self, start: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(length)


def values_at(file: RangedFile, offset: int, dtype: torch.dtype) -> ReadRange:
    """The reader of a contiguous tensor. A mapped file's pages would stay in memory once read."""

    def read_range(start: int, stop: int) -> Tensor:
        values = torch.empty(stop - start, dtype=dtype)
        content, first = bytes_of(values), offset + start * dtype.itemsize
        for done in range(0, len(content), _MOST_BYTES_AT_ONCE):
            length = min(len(content) - done, _MOST_BYTES_AT_ONCE)
            content[done : done + length] = file.read(first + done, length)
        return values

    return read_range


def bytes_of(values: Tensor) -> memoryview:
    """The memory of a tensor on the CPU, which is copied only if it is not contiguous."""
    return values.contiguous().view(-1).view(torch.uint8).numpy().data
