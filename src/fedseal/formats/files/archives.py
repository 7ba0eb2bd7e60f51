"""What the formats that are zip archives share."""

from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.formats.lazy_weights import LazyTensor

_MAX_EXPANSION = 200


def require_modest_expansion(path: Path, expanded: int) -> None:
    if expanded > max(_MAX_EXPANSION * path.stat().st_size, 64 << 20):
        raise CannotCheck(f"{path} expands to {expanded >> 20} MB, which no weights do.")


def strided_member(path: Path, member: str, dtype: Any, offset: int, size: Any, stride: Any) -> Any:
    """A lazy tensor on the bytes of one member. None if it is empty, or of an unknown type."""

    def read() -> Tensor:
        with ZipFile(path) as archive:
            values = torch.frombuffer(bytearray(archive.read(member)), dtype=dtype)
        if torch.Size(size).numel() > len(values):
            raise ValueError("its shape needs more values than the file holds")
        return values.as_strided(size, stride, offset)

    if not isinstance(dtype, torch.dtype) or 0 in size:
        return None
    return LazyTensor(tuple(map(int, size)), read, not dtype.is_floating_point)
