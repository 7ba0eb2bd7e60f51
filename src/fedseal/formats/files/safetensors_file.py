"""Safetensors files, read one tensor at a time."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedseal.formats.files.file_format import FileFormat, Header, Metadata, Writer
from fedseal.formats.lazy_weights import Entries, LazyTensor, LazyWeights
from fedseal.formats.stored_model import StoredModel, damaged
from fedseal.storage import require_known_version


def open_tensors(path: Path) -> tuple[LazyWeights, Metadata]:
    """Returns every tensor exactly as it is stored, and the file's metadata.

    The file stays open, so tensors whose hash was checked outlast its deletion or replacement.

    Raises:
        OSError, SafetensorError: If the file is missing or damaged.
    """
    file = safe_open(path, "pt")
    entries = _entries(file, file.keys(), file.get_tensor)
    return LazyWeights(entries, must_be_finite=False), file.metadata() or {}


def _entries(file: Any, names: list[str], read: Callable[[str], Tensor]) -> Entries:
    entries = {}
    for name in names:
        stored = file.get_slice(name)
        is_integer = stored.get_dtype().startswith(("I", "U", "BOOL"))
        entries[name] = LazyTensor(tuple(stored.get_shape()), partial(read, name), is_integer)
    return entries


def _recognises(header: Header) -> bool:
    """The file begins with the length of its JSON in eight bytes, and then that JSON."""
    return header.start[4:9] == bytes(4) + b"{"


def _read(path: Path) -> StoredModel:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        names = sorted(file.keys())
        real = [name for name in names if not file.get_slice(name).get_dtype().startswith("C")]
        entries = _entries(file, real, partial(_read_tensor, path))
    # safetensors' save_model keeps a tied tensor once, and lists its other names here.
    ties = {name: entries[saved] for name, saved in sorted(metadata.items()) if saved in entries}
    about = dict(json.loads(metadata.get("fedseal", "{}")))
    require_known_version(about.get("version"), str(path))
    return StoredModel(ties | entries, [path], about)


def _read_tensor(path: Path, name: str) -> Tensor:
    # The file is mapped anew for each tensor, so that its pages leave memory with the tensor.
    try:
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)
    except SafetensorError as error:
        raise damaged(path, error) from None


def _load_own(path: Path) -> tuple[Any, Metadata]:
    try:
        with safe_open(path, "pt") as file:
            return load_file(path), file.metadata() or {}
    except SafetensorError as error:
        raise damaged(path, error) from None


def _save(tensors: Any, metadata: Metadata, path: Path) -> None:
    save_file(tensors, path, metadata or None)


SAFETENSORS = FileFormat(
    "safetensors", (".safetensors",), _recognises, _read, Writer(_load_own, _save, is_flat=True)
)
