"""The header of a GGUF file: its settings, and where each tensor lies.

`gguf.GGUFReader` believes every length that a file states, and makes arrays of each token in the
vocabulary. This reader checks each length, and skips the vocabulary.
"""

import math
import struct
from dataclasses import dataclass
from typing import Any, NoReturn

from fedseal.errors import CannotCheck, needs_extra
from fedseal.formats.files.ranges import RangedFile, require_within
from fedseal.formats.limits import MAX_NAME_LENGTH, MAX_TENSORS

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_USUAL_ALIGNMENT = 32
_CHUNK_BYTES = 1 << 20
_MAX_HEADER_BYTES = 128 << 20
_MAX_SETTINGS = 10_000
_MAX_STRINGS = 4_000_000  # the largest vocabularies have under a million, with their merges
_MAX_AXES = 4
_MAX_ROW_VALUES = 1 << 24


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's place in the file. Its rows are made of blocks, which are decoded whole."""

    name: str
    shape: tuple[int, ...]
    kind: Any
    """A `gguf.GGMLQuantizationType`."""
    offset: int
    """From the start of the data."""
    block_values: int
    block_bytes: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) // self.block_values * self.block_bytes


class GgufHeader:
    """Reads the header from front to back, and refuses one that the file does not bear out."""

    def __init__(self, file: RangedFile) -> None:
        self.file = file
        self._position, self._chunk, self._chunk_start, self._strings = 0, b"", 0, 0
        self._require_known_version()
        tensor_count, setting_count = self._number("Q"), self._number("Q")
        if tensor_count > MAX_TENSORS or setting_count > _MAX_SETTINGS:
            self._refuse(f"it states {tensor_count} tensors and {setting_count} settings")
        self.settings = {self._name(): self._value() for _ in range(setting_count)}
        """Arrays and long texts are None."""
        self.tensors = [self._tensor() for _ in range(tensor_count)]
        alignment = self.settings.get("general.alignment", _USUAL_ALIGNMENT)
        if not (isinstance(alignment, int) and alignment > 0):
            self._refuse("its alignment is not a positive number")
        self.data_start = self._position + -self._position % alignment
        self._require_own_places()

    def _require_known_version(self) -> None:
        if self._bytes(len(MAGIC)) != MAGIC:
            self._refuse("it does not begin as a GGUF file does")
        stated = self._bytes(4)
        if int.from_bytes(stated, "big") in _VERSIONS:
            raise CannotCheck(
                f"{self.file.name} is a big-endian GGUF file. Convert a copy of it with "
                "`gguf-convert-endian FILE little`."
            )
        if (version := int.from_bytes(stated, "little")) not in _VERSIONS:
            self._refuse(f"it states GGUF version {version}, and only 2 and 3 are read")

    def _require_own_places(self) -> None:
        end = 0
        for tensor in sorted(self.tensors, key=lambda tensor: tensor.offset):
            if tensor.offset < end:
                self._refuse(f"{tensor.name!r} overlaps another tensor")
            end = tensor.end
        if self.tensors and self.data_start + end > self.file.size:
            raise CannotCheck(
                f"{self.file.name} is truncated or damaged: its tensors need "
                f"{self.data_start + end:,} bytes, and it has {self.file.size:,}. If it is the "
                "first piece of a file that was cut up, join the pieces with `cat`."
            )

    def _tensor(self) -> StoredTensor:
        gguf = needs_extra("gguf")
        name, axes = self._name(), self._number("I")
        if axes > _MAX_AXES:
            self._refuse(f"{name!r} has {axes} axes")
        shape = tuple(reversed([self._number("Q") for _ in range(axes)]))
        code, offset = self._number("I"), self._number("Q")
        if code not in gguf.GGML_QUANT_SIZES:
            raise CannotCheck(
                f"{self.file.name} is damaged, or newer than the gguf package: {name!r} has the "
                f"unknown type {code}. Try `pip install --upgrade gguf`."
            )
        kind = gguf.GGMLQuantizationType(code)
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        row = math.prod(shape[-1:])
        if 0 in shape or row % block_values or row > _MAX_ROW_VALUES:
            self._refuse(f"{name!r} cannot have the shape {shape} in {kind.name}")
        return StoredTensor(name, shape, kind, offset, block_values, block_bytes)

    def _value(self) -> Any:
        kind = self._number("I")
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY:
            self._refuse(f"a setting has the unknown type {kind}")
        self._skip_array(may_nest=True)
        return None

    def _skip_array(self, may_nest: bool) -> None:
        kind, count = self._number("I"), self._number("Q")
        if kind in _NUMBERS:
            self._skip(count * struct.calcsize(_NUMBERS[kind]))
            return
        self._strings += count
        if self._strings > _MAX_STRINGS or not (kind == _STRING or (kind == _ARRAY and may_nest)):
            self._refuse(f"it states an array of {count} values of type {kind}")
        for _ in range(count):
            if kind == _STRING:
                self._skip(int.from_bytes(self._bytes(8), "little"))
            else:
                self._skip_array(may_nest=False)

    def _name(self) -> str:
        if (name := self._text()) is None:
            self._refuse(f"a name has over {MAX_NAME_LENGTH} bytes")
        return name

    def _text(self) -> str | None:
        length = self._number("Q")
        if length <= MAX_NAME_LENGTH:
            return self._bytes(length).decode(errors="replace")
        self._skip(length)
        return None

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(code)))[0]

    def _bytes(self, length: int) -> bytes:
        start = self._position
        self._skip(length)
        if self._position > self._chunk_start + len(self._chunk):
            self._chunk_start = start
            self._chunk = self.file.read(start, min(_CHUNK_BYTES, self.file.size - start))
        return self._chunk[start - self._chunk_start : self._position - self._chunk_start]

    def _skip(self, length: int) -> None:
        require_within(self.file, self._position, length)
        self._position += length
        if self._position > _MAX_HEADER_BYTES:
            self._refuse(f"its header has over {_MAX_HEADER_BYTES >> 20} MB")

    def _refuse(self, cause: str) -> NoReturn:
        raise CannotCheck(f"{self.file.name} is truncated or damaged: {cause}.")
