"""What was read from a file or a folder, and the hash of the files that were read."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedseal.errors import CannotCheck, first_line
from fedseal.formats.lazy_weights import Entries
from fedseal.progress import advance, stage
from fedseal.storage import read_bytes

MAX_SETTINGS_BYTES = 32 << 20
_MAX_SETTINGS_VALUES = 1 << 20
_BYTES_HASHED_AT_ONCE = 1 << 18


@dataclass
class StoredModel:
    """The tensors of a model under their stored names, and the settings that came with them."""

    entries: Entries
    files: list[Path] = field(default_factory=list)
    about: dict[str, Any] = field(default_factory=dict)
    """What fedseal recorded about the model, if it wrote the file."""
    config: dict[str, Any] = field(default_factory=dict)
    adapter_config: dict[str, Any] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    """Why a mark might be missed, if a part of the model was not read."""
    others: list["StoredModel"] = field(default_factory=list)
    """The further sets of weights in a folder or an archive. `files` lists theirs too."""
    place: str = ""
    """The file that holds one of those."""
    is_remote: bool = False
    """Whether reading costs requests, so that even a small model is not read through."""


def cannot_read(path: Path, error: OSError) -> CannotCheck:
    return CannotCheck(f"Cannot read the model {path}: {error.strerror}.")


def damaged(path: Path, error: Exception) -> CannotCheck:
    return CannotCheck(f"{path} is truncated or damaged ({first_line(error)}).")


def read_settings(path: Path) -> dict[str, Any]:
    return settings_in(read_bytes(path, "settings file", MAX_SETTINGS_BYTES), path)


def settings_in(content: bytes, path: Path | str) -> dict[str, Any]:
    """Each value takes many times its bytes in memory, so they are counted first."""
    if sum(map(content.count, (b",", b"[", b"{"))) > _MAX_SETTINGS_VALUES:
        raise CannotCheck(f"{path} is damaged: it has over {_MAX_SETTINGS_VALUES:,} settings.")
    try:
        settings = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CannotCheck(f"{path} is damaged: it is not JSON ({error}).") from None
    if not isinstance(settings, dict):
        raise CannotCheck(f"{path} is damaged: it holds no JSON object.")
    return settings


def hash_of_files(files: Sequence[Path]) -> str:
    """One file's SHA-256. Of several, the SHA-256 of their hashes in hexadecimal, one a line."""
    digests = []
    for path in files:
        try:
            digests.append(_hash_of_file(path))
        except OSError as error:
            raise cannot_read(path, error) from None
    return hash_of_hashes(digests)


def hash_of_hashes(digests: Sequence[str]) -> str:
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(f"{digest}\n" for digest in digests).encode()).hexdigest()


def _hash_of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file, stage(f"Hashing {path.name} (MB)", path.stat().st_size):
        while content := file.read(_BYTES_HASHED_AT_ONCE):
            digest.update(content)
            advance(len(content))
    return digest.hexdigest()
