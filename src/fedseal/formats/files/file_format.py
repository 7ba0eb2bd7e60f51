"""What a format's module provides, and what it is shown to recognise a file by."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from fedseal.formats.files.archives import require_modest_expansion, zip_members
from fedseal.formats.lazy_weights import LazyTensor
from fedseal.formats.stored_model import StoredModel, cannot_read, damaged

Metadata = dict[str, str]
_START_BYTES = 512


class Header:
    """A file's first bytes, and the names of its members if it is a zip archive."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self.start = file.read(_START_BYTES)
        except OSError as error:
            raise cannot_read(path, error) from None
        self.is_zip = self.start.startswith(b"PK\x03\x04")

    @cached_property
    def members(self) -> list[str]:
        if not self.is_zip:
            return []
        try:
            members = zip_members(self.path)
        except Exception as error:  # a damaged archive fails in many ways
            raise damaged(self.path, error) from None
        require_modest_expansion(self.path, sum(member.file_size for member in members))
        return [member.filename for member in members]

    def has_member(self, name: str) -> bool:
        """Whether this file lies in the one folder in which PyTorch puts an archive's members."""
        return f"{root_of(self.members)}/{name}" in self.members


def root_of(members: list[str]) -> str:
    return members[0].partition("/")[0] if members else ""


@dataclass(frozen=True)
class Loaded:
    """All that the user's own file holds, with nothing left out or renamed."""

    content: Any
    """Its tensors give their shapes and types, and which are tied. Their values are not for use."""
    metadata: Metadata
    entry_of: Callable[[Tensor], LazyTensor]
    """Gives the values of one of those tensors."""


@dataclass(frozen=True)
class Writer:
    """How to write a copy of the user's own file."""

    load: Callable[[Path], Loaded]
    save: Callable[[Any, Metadata, Path], str | None]
    """Returns the file's SHA-256, if it could be taken on the way."""
    is_flat: bool
    """Whether the content only maps names to tensors, which `save` takes as lazy ones."""


@dataclass(frozen=True)
class FileFormat:
    """One format of weights."""

    name: str
    """As in "fedseal reads NAME files"."""
    suffixes: tuple[str, ...]
    """The usual ones, by which a folder's main model is found."""
    recognises: Callable[[Header], bool]
    read: Callable[[Path], StoredModel]
    """The file comes from a stranger, so this must run none of its code."""
    writer: Writer | None = None
    holds_its_settings: bool = False
    """Whether a config.json beside the file says nothing about its weights."""
