"""NumPy's .npz archives, in which Flower's users often save a model."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.formats.files.file_format import FileFormat, Header
from fedseal.formats.lazy_weights import LazyTensor
from fedseal.formats.stored_model import StoredModel


def _recognises(header: Header) -> bool:
    return bool(header.members) and all(name.endswith(".npy") for name in header.members)


def _read(path: Path) -> StoredModel:
    with ZipFile(path) as archive:
        return StoredModel(dict(_arrays(path, archive)), [path])


def _arrays(path: Path, archive: ZipFile) -> Iterator[tuple[str, LazyTensor]]:
    def read(member: str) -> Tensor:
        with np.load(path, allow_pickle=False) as arrays:
            return torch.from_numpy(arrays[member])

    for member in archive.namelist():
        with archive.open(member) as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            header = np.lib.format.read_array_header_1_0
            shape, _, dtype = (header if old else np.lib.format.read_array_header_2_0)(file)
        if dtype.kind == "O":
            raise CannotCheck(
                f"{path} holds Python objects in place of arrays. Do not load it: that would run "
                "its maker's code. If you made it, save it as np.savez(path, *arrays)."
            )
        if math.prod(shape) * dtype.itemsize > archive.getinfo(member).file_size:
            raise ValueError(f"{member[:100]!r} needs more values than the file holds")
        if dtype.kind in "fiu":
            yield member[:-4], LazyTensor(shape, partial(read, member), dtype.kind != "f")


NUMPY_ARCHIVE = FileFormat(".npz", (".npz",), _recognises, _read)
