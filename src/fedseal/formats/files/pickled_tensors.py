"""The tensors that PyTorch's pickles describe, read lazily from where their bytes lie."""

import io
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.formats.files.pickles import Global, Instance, read_pickle
from fedseal.formats.files.ranges import LocalFile
from fedseal.formats.lazy_weights import LazyTensor

_MAX_PICKLE_BYTES = 256 << 20
_MAX_AXES = 16
_SMALL_TENSOR = 1 << 20  # an expanded buffer may repeat its values
_MOST_SPARSE = 1000
_STORAGES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Untyped": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "QInt8": torch.int8,
    "QUInt8": torch.uint8,
    "QInt32": torch.int32,
    "QUInt4x2": torch.uint8,
    "QUInt2x4": torch.uint8,
}
_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


@dataclass
class Storage:
    """Bytes in a file. In the format before PyTorch 1.6 their place is known only later."""

    dtype: torch.dtype
    size: int
    read: Callable[[int, int], bytes] | None = None
    is_big_endian: bool = False

    def values(self, dtype: torch.dtype, start: int, stop: int) -> Tensor:
        if self.read is None:
            raise ValueError("its values are missing")
        content = bytearray(self.read(start * dtype.itemsize, (stop - start) * dtype.itemsize))
        data = torch.frombuffer(content, dtype=torch.uint8)
        if self.is_big_endian:
            data = data.view(-1, dtype.itemsize).flip(1).flatten()
        return data.view(dtype)


def storage_in(path: Path, member: ZipInfo, dtype: torch.dtype) -> Storage:
    """A member of a zip archive. PyTorch compresses none, but other tools may."""
    file = LocalFile(path)

    def read(start: int, length: int) -> bytes:
        if member.compress_type != ZIP_STORED:
            with ZipFile(path) as archive, archive.open(member) as content:
                content.seek(start)
                return content.read(length)
        name_and_extra = struct.unpack("<26xHH", file.read(member.header_offset, 30))
        return file.read(member.header_offset + 30 + sum(name_and_extra) + start, length)

    return Storage(dtype, member.file_size, read)


def strided(storage: Storage, offset: Any, size: Any, stride: Any) -> LazyTensor | None:
    """A tensor on a storage's bytes. None if it is empty or complex."""
    dtype, shape, steps = storage.dtype, _numbers(size), _numbers(stride)
    if 0 in shape or dtype.is_complex:
        return None
    (first,), count = _numbers([offset]), math.prod(shape)
    span = 1 + sum((length - 1) * step for length, step in zip(shape, steps, strict=True))
    if (first + span) * dtype.itemsize > storage.size or count > max(span, _SMALL_TENSOR):
        raise ValueError("a tensor's shape needs more values than the file holds")

    def read_range(start: int, stop: int) -> Tensor:
        return storage.values(dtype, first + start, first + stop)

    usual = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if all(step == own or length == 1 for step, own, length in zip(steps, usual, shape)):
        return LazyTensor.from_ranges(shape, read_range, dtype)

    def read() -> Tensor:
        return read_range(0, span).as_strided(shape, steps).contiguous()

    return LazyTensor(shape, read, not dtype.is_floating_point, dtype=dtype)


def _numbers(values: Any) -> tuple[int, ...]:
    if isinstance(values, Instance):  # torch.Size
        (values,) = values.arguments
    if len(values) > _MAX_AXES or not all(type(n) is int and 0 <= n < 1 << 62 for n in values):
        raise ValueError("a tensor has a shape that none can have")
    return tuple(values)


def load_archive(path: Path) -> Any:
    """What torch.save or torch.jit.save wrote, with a `LazyTensor` for each tensor."""
    with ZipFile(path) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if members["data.pkl"].file_size > _MAX_PICKLE_BYTES:
            raise CannotCheck(f"{path} has over {_MAX_PICKLE_BYTES >> 20} MB beside its tensors.")
        pickled = _start_of(archive, members["data.pkl"])
        is_big = "byteorder" in members and _start_of(archive, members["byteorder"], 3) == b"big"

    def storage(saved: Any) -> Storage:
        found = storage_in(path, members[f"data/{_key(saved)}"], _type_of(saved[1]))
        found.is_big_endian = is_big
        return found

    return read_pickle(io.BytesIO(pickled), _rebuilt, storage)


def _start_of(archive: ZipFile, member: ZipInfo, length: int | None = None) -> bytes:
    """A member may expand to more than its stated size, and this stops there."""
    with archive.open(member) as content:
        return content.read(length or member.file_size)


def load_stream(path: Path) -> Any:
    """The format before PyTorch 1.6: five pickles, and then each storage after its length."""
    file, storages = LocalFile(path), dict[str, Storage]()
    start = io.BytesIO(file.read(0, min(file.size, _MAX_PICKLE_BYTES)))

    def storage(saved: Any) -> Any:
        if saved[0] == "module":  # a class, saved with its source
            return saved[1]
        dtype, (count,) = _type_of(saved[1]), _numbers(saved[4:5])
        return storages.setdefault(_key(saved), Storage(dtype, count * dtype.itemsize))

    *_, content, keys = (read_pickle(start, _rebuilt, storage) for _ in range(5))
    end = start.tell()
    for key in keys:
        found = storages[key if isinstance(key, str) else ""]
        found.read = partial(_read_after, file, end + 8)
        end += 8 + found.size
    if end > file.size:
        raise ValueError("it ends before its tensors do")
    return content


def _read_after(file: LocalFile, offset: int, start: int, length: int) -> bytes:
    return file.read(offset + start, length)


def _key(saved: Any) -> str:
    if not isinstance(saved[2], str) or len(saved[2]) > 100:
        raise ValueError("a storage has no name")
    return saved[2]


def _type_of(storage_class: Global) -> torch.dtype:
    return _STORAGES[storage_class.name[:40].removesuffix("Storage")]


def _rebuilt(maker: Global, arguments: Any) -> Any:
    """What one of torch's functions for rebuilding tensors would give. None for all else."""
    if maker.name == "_rebuild_from_type_v2" and isinstance(arguments[0], Global):
        function, _, own, attributes = arguments  # a subclass, which may only wrap other tensors
        return attributes if function.name == maker.name else _rebuilt(function, own) or attributes
    if maker.name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
        return arguments[0]
    if maker.name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
        return strided(*arguments[:4])
    if maker.name == "_rebuild_tensor_v3":
        own, dtype = arguments[0], _DTYPES[arguments[6].name]
        return strided(Storage(dtype, own.size, own.read, own.is_big_endian), *arguments[1:4])
    if maker.name == "_rebuild_device_tensor_from_cpu_tensor":
        return arguments[0]
    if maker.name == "_rebuild_qtensor":
        return _quantised(strided(*arguments[:4]), *arguments[4][1:4])
    if maker.name == "_rebuild_sparse_tensor":
        return _sparse(arguments[0].arguments[0], arguments[1])
    return None


def _quantised(codes: LazyTensor | None, scale: Any, zero: Any, axis: Any = 0) -> LazyTensor | None:
    if codes is None:
        return None

    def along_axis(values: Any) -> Tensor:
        stored = values.read() if isinstance(values, LazyTensor) else torch.tensor(float(values))
        return stored.float().view(-1, *[1] * (len(codes.shape) - 1 - axis % len(codes.shape)))

    return LazyTensor(codes.shape, lambda: (codes.read() - along_axis(zero)) * along_axis(scale))


def _sparse(layout: Any, parts: Any) -> LazyTensor | None:
    is_by_coordinates = layout == "torch.sparse_coo"
    *indices, values, size = parts[: 3 if is_by_coordinates else 4]
    if not all(isinstance(part, LazyTensor) for part in (*indices, values)):
        return None
    shape = _numbers(size)
    if math.prod(shape) > max(_MOST_SPARSE * values.size, _SMALL_TENSOR):
        raise ValueError("a sparse tensor's shape is far larger than its values")

    def read() -> Tensor:
        stored: Any = [part.read() for part in (*indices, values)]
        if is_by_coordinates:
            return torch.sparse_coo_tensor(
                stored[0], stored[1], shape, check_invariants=True
            ).to_dense()
        kinds = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
        (kind,) = (kind for kind in kinds if str(kind) == layout)
        sparse = torch.sparse_compressed_tensor(
            stored[0], stored[1], stored[2], shape, layout=kind, check_invariants=True
        )
        return sparse.to_dense()

    return LazyTensor(shape, read, values.integer)


def as_array(node: Any) -> LazyTensor | None:
    """The values of a pickled NumPy array of floats."""
    if not (isinstance(node, Instance) and getattr(node.maker, "name", "") == "_reconstruct"):
        return None
    _, shape, dtype, is_fortran, content = node.state
    kinds = {"f2": torch.float16, "f4": torch.float32, "f8": torch.float64}
    if not isinstance(kind := dtype.arguments[0], str) or kind not in kinds or not shape:
        return None
    data = content.arguments[0] if isinstance(content, Instance) else content  # bytes, as text

    def read(start: int, length: int) -> bytes:
        part = data[start : start + length]
        return part.encode("latin-1") if isinstance(part, str) else part

    sizes = _numbers(shape)
    steps = [math.prod(sizes[:n] if is_fortran else sizes[n + 1 :]) for n in range(len(sizes))]
    return strided(Storage(kinds[kind], len(data), read, dtype.state[1] == ">"), 0, sizes, steps)
