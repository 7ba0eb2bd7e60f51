"""Writing a PyTorch checkpoint in pieces, with the bytes that `torch.save` would give it.

PyTorch writes the archive with room for each tensor. The values and their checksums go in after.
"""

import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile, ZipInfo

import torch
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.formats.files.checkpoint import load_own
from fedseal.formats.files.mapped_storages import MappedStorages, holds_storage, offset_of
from fedseal.formats.files.ranges import LocalFile, bytes_of
from fedseal.formats.lazy_weights import LazyTensor
from fedseal.formats.writing.checkpoint_parts import arrays_in
from fedseal.progress import advance

_DIRECTORY_ENTRY = struct.Struct("<28xHHH12x")
_CHECKSUM_IN_DIRECTORY, _CHECKSUM_AFTER_CONTENT = 16, 4
_IDENTIFIER, _DIGITS = "/.data/serialization_id", 20


def write_in_pieces(content: Any, values: Mapping[int, LazyTensor], path: Path) -> None:
    """The content's tensors are empty. `values` has those of each, by the address of its memory."""
    with path.open("wb") as file, torch.serialization.skip_data():
        torch.save(content, file)
    storages, written = MappedStorages(path), LocalFile(path)
    pairs = zip(arrays_in(content), arrays_in(load_own(path, storages)), strict=True)
    sources = {
        storages.place_of(saved): values[empty.data_ptr()]
        for (_, empty), (_, saved) in pairs
        if isinstance(empty, Tensor) and empty.data_ptr() in values
    }
    with ZipFile(path) as archive:
        members, directory = archive.infolist(), archive.start_dir
    offsets = [offset_of(written, member) for member in members]
    if sources.keys() != {at for at, member in zip(offsets, members) if holds_storage(member)}:
        raise FedsealError(
            f"{path.name} holds tensors in places where fedseal cannot write them. Save the "
            "model's state_dict() alone, best as safetensors."
        )
    with path.open("r+b") as file:
        for place, (offset, member) in enumerate(zip(offsets, members)):
            file.seek(offset)
            if holds_storage(member):
                _fill(file, member, sources[offset])
            elif member.filename.endswith(_IDENTIFIER):
                identifier = file.read(_DIGITS) + _combined_checksum(members[:place])
                file.seek(offset)
                file.write(identifier[: member.file_size])
                member.CRC = zlib.crc32(identifier[: member.file_size])
        _write_checksums(file, members, offsets, directory)


def _fill(file: BinaryIO, member: ZipInfo, source: LazyTensor) -> None:
    member.CRC = 0
    for piece in source.pieces():
        content = bytes_of(piece)
        member.CRC = zlib.crc32(content, member.CRC)
        file.write(content)
        advance(len(piece))


def _combined_checksum(members: list[ZipInfo]) -> bytes:
    """PyTorch names a file by this. With it, a copy that is issued again has the same bytes."""
    combined = 0
    for member in (member for member in members if member.file_size):
        combined ^= (member.CRC + 0x9E3779B9 + (combined << 6) + (combined >> 2)) % (1 << 64)
    return str(combined).zfill(_DIGITS).encode()


def _write_checksums(
    file: BinaryIO, members: list[ZipInfo], offsets: list[int], directory: int
) -> None:
    """A zip archive has each after the member's content, and again in its directory."""
    for member, offset in zip(members, offsets):
        after = offset + member.file_size + _CHECKSUM_AFTER_CONTENT
        for place in (after, directory + _CHECKSUM_IN_DIRECTORY) if member.file_size else ():
            file.seek(place)
            file.write(member.CRC.to_bytes(4, "little"))
        file.seek(directory)
        lengths = _DIRECTORY_ENTRY.unpack(file.read(_DIRECTORY_ENTRY.size))
        directory += _DIRECTORY_ENTRY.size + sum(lengths)
