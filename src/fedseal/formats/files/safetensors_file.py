"""Safetensors files, read and written in pieces."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.formats.files.file_format import FileFormat, Header, Loaded, Metadata, Writer
from fedseal.formats.files.ranges import (
    LocalFile,
    OpenFile,
    RangedFile,
    UnchangingFile,
    bytes_of,
    values_at,
)
from fedseal.formats.lazy_weights import Entries, LazyTensor, LazyWeights
from fedseal.formats.stored_model import MAX_SETTINGS_BYTES, StoredModel, damaged
from fedseal.progress import advance
from fedseal.storage import require_known_version

# In the order in which the library lays tensors out, which keeps each aligned.
DTYPES = {
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_LENGTH_BYTES = 8
_MOST_BYTES_MAPPED = 8 << 20


def open_tensors(path: Path) -> tuple[LazyWeights, Metadata]:
    """Returns every tensor exactly as it is stored, and the file's metadata.

    The file stays open, so tensors whose hash was checked outlast its deletion or replacement.

    Raises:
        OSError, SafetensorError: If the file is missing or damaged.
    """
    if path.stat().st_size > _MOST_BYTES_MAPPED:
        metadata = _checked_metadata(path)
        return LazyWeights(_entries(OpenFile(path), path), must_be_finite=False), metadata
    # A keeper may hold more small models than a process may have open files.
    file = safe_open(path, "pt")
    entries = {
        name: replace(entry, read=partial(file.get_tensor, name), read_range=None)
        for name, entry in _entries(LocalFile(path), path).items()
    }
    return LazyWeights(entries, must_be_finite=False), file.metadata() or {}


def write_tensors(file: BinaryIO, entries: Mapping[str, LazyTensor], metadata: Metadata) -> None:
    """Writes what the library would, piece by piece. Each entry must state its type."""
    _write(file, entries, metadata, lambda _: None)


def _write(
    file: BinaryIO,
    entries: Mapping[str, LazyTensor],
    metadata: Metadata,
    on_write: Callable[[bytes | memoryview], None],
) -> None:
    def write(content: bytes | memoryview) -> None:
        on_write(content)
        file.write(content)

    codes = {name: _code_of(name, entry) for name, entry in entries.items()}
    names = sorted(entries, key=lambda name: (list(DTYPES).index(codes[name]), name))
    header: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))} if metadata else {}
    end = 0
    for name in names:
        start, end = end, end + entries[name].size * DTYPES[codes[name]].itemsize
        shape = list(entries[name].shape)
        header[name] = {"dtype": codes[name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for name in names:
        if entries[name].is_blank:
            file.truncate(file.seek(entries[name].nbytes, os.SEEK_CUR))
            continue
        for piece in entries[name].pieces():
            write(bytes_of(piece.to(DTYPES[codes[name]])))
            advance(len(piece))


def _code_of(name: str, entry: LazyTensor) -> str:
    if entry.dtype not in _CODES:
        raise FedsealError(f"The tensor {name} has the type {entry.dtype}, which cannot be stored.")
    return _CODES[entry.dtype]


def _checked_metadata(path: Path) -> Metadata:
    # For PyTorch the library maps the file as writable, which fails if it is larger than memory.
    with safe_open(path, "np") as file:
        return file.metadata() or {}


def _entries(file: RangedFile, path: Path) -> Entries:
    """The library has checked the header by now, and does not tell where a tensor lies."""
    length = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    header = json.loads(file.read(_LENGTH_BYTES, length))
    entries = {}
    for name in sorted(header.keys() - {"__metadata__"}):
        stored = header[name]
        shape, offset = tuple(stored["shape"]), _LENGTH_BYTES + length + stored["data_offsets"][0]
        if dtype := DTYPES.get(stored["dtype"]):
            entries[name] = LazyTensor.from_ranges(shape, values_at(file, offset, dtype), dtype)
        else:  # of less than a byte a value
            entries[name] = LazyTensor(shape, partial(_read_tensor, path, name))
    return entries


def _recognises(header: Header) -> bool:
    """The file begins with the length of its JSON in eight bytes, and then that JSON."""
    return header.start[4:9] == bytes(4) + b"{"


def _read(path: Path) -> StoredModel:
    if int.from_bytes(LocalFile(path).read(0, _LENGTH_BYTES), "little") > MAX_SETTINGS_BYTES:
        raise ValueError(f"its header has over {MAX_SETTINGS_BYTES >> 20} MB")
    metadata = _checked_metadata(path)
    stored = _entries(LocalFile(path), path)
    entries = {name: entry for name, entry in stored.items() if entry.dtype != torch.complex64}
    # safetensors' save_model keeps a tied tensor once, and lists its other names here.
    ties = {name: entries[saved] for name, saved in sorted(metadata.items()) if saved in entries}
    about = dict(json.loads(metadata.get("fedseal", "{}")))
    require_known_version(about.get("version"), str(path))
    return StoredModel(ties | entries, [path], about)


def _read_tensor(path: Path, name: str) -> Tensor:
    try:
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)
    except SafetensorError as error:
        raise damaged(path, error) from None


def _load_own(path: Path) -> Loaded:
    try:
        metadata = _checked_metadata(path)
    except SafetensorError as error:
        raise damaged(path, error) from None
    content, entries = {}, {}
    for name, entry in _entries(UnchangingFile(path), path).items():
        # One value stands for them all, and its address tells the tensor from the others.
        content[name] = torch.empty((), dtype=DTYPES[_code_of(name, entry)]).expand(entry.shape)
        entries[content[name].untyped_storage().data_ptr()] = entry
    return Loaded(content, metadata, lambda tensor: entries[tensor.untyped_storage().data_ptr()])


def _save(entries: Entries, metadata: Metadata, path: Path) -> str | None:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        _write(file, entries, metadata, digest.update)
    has_holes = any(entry.is_blank for entry in entries.values())
    return None if has_holes else digest.hexdigest()


SAFETENSORS = FileFormat(
    "safetensors", (".safetensors",), _recognises, _read, Writer(_load_own, _save, is_flat=True)
)
