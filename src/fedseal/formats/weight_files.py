"""One file of weights, told by its first bytes. Reading it runs no code."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedseal.errors import CannotCheck, FedsealError, first_line
from fedseal.formats.archives import read_archive
from fedseal.formats.checkpoints import load_checkpoint, tensors_in
from fedseal.formats.lazy_weights import LazyTensor, in_memory
from fedseal.formats.stored_model import StoredModel
from fedseal.storage import require_known_version

_PICKLED_MAGIC_NUMBER = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # opens files from before torch 1.6
_GIT_LFS_POINTER = b"version https://git-lfs"


def format_of(path: Path) -> str:
    """ "safetensors", "zip" or "pickle". Any other file is refused without being read."""
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise CannotCheck(f"Cannot read the model {path}: {error.strerror}.") from None
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return "safetensors"
    if start.startswith(b"PK\x03\x04"):
        return "zip"
    if _PICKLED_MAGIC_NUMBER in start:
        return "pickle"
    if start.startswith(_GIT_LFS_POINTER):
        raise CannotCheck(f"{path} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
    raise CannotCheck(
        f"{path} is not a weights file, or is truncated. fedseal reads safetensors, PyTorch, "
        ".npz and .onnx files, and Hugging Face folders."
    )


def read_file(path: Path) -> StoredModel:
    kind = format_of(path)
    try:
        if kind == "safetensors":
            return _read_safetensors(path)
        if kind == "zip" and (entries := read_archive(path)) is not None:
            return StoredModel(entries, [path])
        return from_checkpoint(load_checkpoint(path), path)
    except FedsealError:
        raise
    except Exception as error:  # a damaged archive fails in many ways
        raise CannotCheck(f"{path} is truncated or damaged ({first_line(error)}).") from None


def from_checkpoint(checkpoint: Any, *files: Path) -> StoredModel:
    entries = {name: in_memory(tensor) for name, tensor in tensors_in(checkpoint).items()}
    return StoredModel(entries, list(files))


def _read_safetensors(path: Path) -> StoredModel:
    entries = {}
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        for name in sorted(file.keys()):
            part = file.get_slice(name)
            if not part.get_dtype().startswith("C"):  # complex
                integer = part.get_dtype().startswith(("I", "U", "BOOL"))
                read = partial(_read_tensor, path, name)
                entries[name] = LazyTensor(tuple(part.get_shape()), read, integer)
    # safetensors' save_model keeps a tied tensor once, and lists its other names here.
    ties = {name: entries[kept] for name, kept in sorted(metadata.items()) if kept in entries}
    about = dict(json.loads(metadata.get("fedseal", "{}")))
    require_known_version(about.get("version"), str(path))
    return StoredModel(ties | entries, [path], about)


def _read_tensor(path: Path, name: str) -> Tensor:
    # The file is mapped anew for each tensor, so that its pages leave memory with the tensor.
    try:
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)
    except SafetensorError as error:
        raise CannotCheck(f"{path} is truncated or damaged ({first_line(error)}).") from None
