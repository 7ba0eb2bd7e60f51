"""Where in its file each tensor of a mapped PyTorch checkpoint lies.

A mapped page stays in memory once it is touched, so the values are read from the file instead.
"""

import struct
from pathlib import Path
from zipfile import ZipFile, ZipInfo

from torch import Tensor, UntypedStorage

from fedseal.formats.files.ranges import LocalFile, UnchangingFile, values_at
from fedseal.formats.lazy_weights import LazyTensor, in_memory, is_dense

_LOCAL_HEADER = struct.Struct("<26xHH")


class MappedStorages:
    """Is given to `torch.load` as its `map_location`, and so sees every storage."""

    def __init__(self, path: Path) -> None:
        self._file, self._addresses = UnchangingFile(path), set[int]()
        with ZipFile(path) as archive:
            stored = [one for one in archive.infolist() if holds_storage(one)]
        self._offsets = {offset_of(self._file, member) for member in stored}
        self._shift: int | None = None

    def __call__(self, storage: UntypedStorage, _location: str) -> UntypedStorage:
        if storage.nbytes():
            self._addresses.add(storage.data_ptr())
        return storage

    def place_of(self, tensor: Tensor) -> int | None:
        """The byte at which the tensor's first value lies. None if it is not in the file."""
        if not is_dense(tensor) or tensor.untyped_storage().data_ptr() not in self._addresses:
            return None
        if self._shift is None:
            shift = min(self._addresses) - min(self._offsets)
            if {address - shift for address in self._addresses} != self._offsets:
                return None
            self._shift = shift
        return tensor.data_ptr() - self._shift

    def entry_of(self, tensor: Tensor) -> LazyTensor:
        if not tensor.numel() or (place := self.place_of(tensor)) is None:
            return in_memory(tensor)
        shape, steps = tuple(tensor.shape), tensor.stride()
        read_range = values_at(self._file, place, tensor.dtype)
        if tensor.is_contiguous():
            return LazyTensor.from_ranges(shape, read_range, tensor.dtype)
        span = 1 + sum((size - 1) * step for size, step in zip(shape, steps))
        return LazyTensor(
            shape,
            lambda: read_range(0, span).as_strided(shape, steps),
            integer=not tensor.is_floating_point(),
            dtype=tensor.dtype,
        )


def holds_storage(member: ZipInfo) -> bool:
    return member.filename.split("/")[1:-1] == ["data"] and member.file_size > 0


def offset_of(file: LocalFile, member: ZipInfo) -> int:
    """Where the content of an archive's member begins."""
    lengths = _LOCAL_HEADER.unpack(file.read(member.header_offset, _LOCAL_HEADER.size))
    return member.header_offset + _LOCAL_HEADER.size + sum(lengths)
