"""An append-only file of JSON lines. Each line's checksum covers the lines before it."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedseal.errors import FedsealError

Entry = dict[str, Any]


class RecordFile:
    """Reads each line once, so that it can follow what other processes append."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._position = 0
        self._lines = 0
        self._checksum = ""
        self._last_line = b""

    def new_entries(self) -> Iterator[Entry]:
        try:
            with self.path.open("rb") as file:
                file.seek(self._position - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:
                    raise FedsealError(
                        f"The record {self.path} was replaced while it was open, perhaps by an "
                        "older backup. Nothing was written. Put the newest record back, and open "
                        "the folder again."
                    )
                lines = file.readlines()
        except OSError as error:
            raise FedsealError(f"Cannot read the record {self.path}: {error.strerror}.") from None
        for line in lines:
            if line.strip():
                entry = self._checked(line)
                if entry is None and not line.endswith(b"\n"):
                    return  # a kill cut this line short, so its copy never left
                if entry is None:
                    raise self._damaged(f"entry {self._lines + 1} was altered, or one is missing")
                self._lines += 1
                self._last_line = b""
                yield entry
            self._last_line += line
            self._position += len(line)

    def append(self, entry: Entry) -> None:
        """Durable on return. The caller holds the folder's lock and has read every entry."""
        try:
            with self.path.open("r+b") as file:
                file.seek(self._position - 1)
                separator = "" if file.read(1) == b"\n" else "\n"
                file.write((separator + line_of(entry, self._checksum)).encode())
                file.truncate()
                os.fsync(file.fileno())
        except OSError as error:
            raise FedsealError(
                f"Cannot write {self.path}: {error.strerror}. No copy was issued."
            ) from None

    def _checked(self, line: bytes) -> Entry | None:
        try:
            entry = dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            return None
        stated = entry.pop("checksum", None)
        if stated != _checksum(entry, self._checksum):
            return None
        self._checksum = stated
        return entry

    def _damaged(self, cause: str) -> FedsealError:
        return FedsealError(f"The record {self.path} is damaged: {cause}. Restore it from a copy.")


def line_of(entry: Entry, previous_checksum: str = "") -> str:
    return json.dumps(entry | {"checksum": _checksum(entry, previous_checksum)}) + "\n"


def _checksum(entry: Entry, previous: str) -> str:
    return hashlib.sha256((previous + json.dumps(entry, sort_keys=True)).encode()).hexdigest()[:16]
