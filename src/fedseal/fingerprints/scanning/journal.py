"""The suspects that a scan has finished, so that the next one reads only what is new."""

import hashlib
import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fedseal.fingerprints.scanning.rows import Scanned
from fedseal.storage import read_bytes, write_atomically

_LINE = TypeAdapter(tuple[str, Scanned])


class Journal:
    """A file of JSON lines beside the table. Deleting it loses nothing but time."""

    def __init__(self, table: Path | None, settings: object) -> None:
        """`settings` is all that decides a result beside the suspect, as JSON values."""
        self._settings = [version("fedseal"), settings]
        self._path = table and table.with_name(f"{table.name}.progress")
        self._rows: dict[str, Scanned] = {}
        if self._path is None:
            return
        earlier = read_bytes(self._path, "scan's progress") if self._path.exists() else b""
        for line in earlier.splitlines():
            with suppress(ValidationError):  # a kill may have cut the last line short
                self._rows.update([_LINE.validate_json(line)])
        # This also shows at once that the table's folder can be written.
        write_atomically(self._path, b"".join(map(_line, self._rows.items())))

    def get(self, identity: object) -> Scanned | None:
        return self._rows.get(self._key(identity))

    def add(self, identity: object, row: Scanned) -> None:
        if self._path:
            with self._path.open("ab") as file, suppress(ValueError):  # a name may not be Unicode
                file.write(_line((self._key(identity), row)))

    def _key(self, identity: object) -> str:
        return hashlib.sha256(json.dumps([self._settings, identity]).encode()).hexdigest()


def _line(entry: tuple[str, Scanned]) -> bytes:
    return _LINE.dump_json(entry) + b"\n"
