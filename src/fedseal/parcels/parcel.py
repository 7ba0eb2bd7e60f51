"""A parcel's file. It holds both versions of every block, of which the recipient can open one.

In order: a first line; the copy's files with zeros for the marked tensors; those tensors, piece by
piece; the index; the keeper's signed note; and the lengths of the last two. Every length and
position is the same whichever bits the recipient chose.
"""

import hashlib
import json
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Annotated, BinaryIO, Literal

import numpy as np
import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import AfterValidator, Field
from torch import Tensor

from fedseal.disk import read_unless_hole
from fedseal.errors import FedsealError
from fedseal.expansion import derive_secret
from fedseal.formats.lazy_weights import LazyTensor
from fedseal.parcels import protocol
from fedseal.parcels.blocks import by_block
from fedseal.parcels.documents import DeliveryNote, PublicKey, SignedRequest, split, validated
from fedseal.parcels.protocol import BLOCKS, Choice
from fedseal.progress import advance, stage
from fedseal.records import Blob, Bytes32, Record, Shape
from fedseal.storage import require_known_version

FIRST_LINE = b"fedseal parcel\n"
PIECE_VALUES = BLOCKS << 10  # few enough to stay in the processor's cache
MAX_INDEX_BYTES, MAX_NOTE_BYTES = 16 << 20, 1 << 16
MAX_EXPANSION = 16
"""How much larger than its parcel a copy may be. One tensor can stand in several files."""
_LENGTHS = struct.Struct("<QQ")
_TAG_BYTES, _PAGE_BYTES, _PAGES_A_FRAME = 16, 4096, 256
_FRAME_BYTES = _PAGE_BYTES * _PAGES_A_FRAME

Versions = Callable[[int, int], tuple[Tensor, Tensor]]
"""Both versions of the values from `start` to `stop` of a flattened tensor."""


def is_plain_path(path: str) -> bool:
    """Whether it names a visible file inside the copy, on every system."""
    return path.isprintable() and all(
        name and name[0] != "." and "\\" not in name and not PureWindowsPath(name).drive
        for name in path.split("/")
    )


def _inside_the_copy(path: str) -> str:
    if not is_plain_path(path):
        raise ValueError("a path leaves the copy")
    return path


FilePath = Annotated[str, Field(max_length=1000), AfterValidator(_inside_the_copy)]


class PackedFile(Record):
    path: FilePath
    size: int = Field(ge=0)
    stored: int = Field(ge=0)
    """The bytes that it takes in the parcel."""


class PackedTensor(Record):
    shape: Shape
    dtype: Literal["float16", "bfloat16", "float32", "float64"]
    places: tuple[tuple[FilePath, str, str], ...] = Field(min_length=1)
    """Each model file, place in that file and name under which it stands."""

    @property
    def type(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def stored(self, values: int | None = None) -> int:
        """The bytes that so many of its first values take in the parcel, by default all."""
        count = math.prod(self.shape) if values is None else values
        rows, pieces = -(-count // BLOCKS), -(-count // PIECE_VALUES)
        return 2 * BLOCKS * (rows * self.type.itemsize + pieces * _TAG_BYTES)


class Index(Record):
    """The keeper's half of the transfer, and what the parcel holds."""

    sender: PublicKey
    shares: Blob = Field(min_length=64 * BLOCKS, max_length=64 * BLOCKS)
    master_hash: Bytes32
    """AES-GCM can open one text under two keys, so the master key is checked on its own."""
    opens: FilePath | None = None
    """The file that opens the copy, unless that is the folder."""
    files: tuple[PackedFile, ...] = Field(min_length=1)
    tensors: tuple[PackedTensor, ...] = Field(min_length=1)

    @property
    def copy_bytes(self) -> int:
        return sum(file.size for file in self.files)


class ParcelWriter:
    """Call `add_file` for every file, then `add_tensor` for every marked tensor, then `close`."""

    def __init__(self, file: BinaryIO, request: SignedRequest) -> None:
        self._file, self._request, self._hash = file, request, hashlib.sha256()
        self._sender, self._shares, self._master, keys = protocol.send(
            request.each_point, request.digest
        )
        self._ciphers = [AESGCM(key) for key in keys]
        self._files: list[PackedFile] = []
        self._tensors: list[PackedTensor] = []
        self._write(FIRST_LINE)

    def add_file(self, path: str, source: Path) -> None:
        """Pages of zeros are left out."""
        cipher, began = _cipher_of_files(self._master), self._file.tell()
        with source.open("rb") as file:
            for number, start in enumerate(range(0, source.stat().st_size, _FRAME_BYTES)):
                frame = read_unless_hole(file, start, _FRAME_BYTES)
                filled = frame.ljust(-(-len(frame) // _PAGE_BYTES) * _PAGE_BYTES, b"\0")
                pages = np.frombuffer(filled, np.uint64).reshape(-1, _PAGE_BYTES // 8)
                used = pages.max(1) > 0
                plain = used.tobytes().ljust(_PAGES_A_FRAME, b"\0") + pages[used].tobytes()
                sealed = cipher.encrypt(_nonce(len(self._files), number), plain, None)
                self._write(len(sealed).to_bytes(4, "little") + sealed)
        stored = self._file.tell() - began
        self._files.append(PackedFile(path=path, size=source.stat().st_size, stored=stored))

    def add_tensor(self, tensor: PackedTensor, versions: Versions) -> None:
        size = math.prod(tensor.shape)
        for number, start in enumerate(range(0, size, PIECE_VALUES)):
            nonce = _nonce(len(self._tensors), number)
            for bit, values in enumerate(versions(start, min(start + PIECE_VALUES, size))):
                blocks = zip(self._ciphers[bit::2], _bytes_of_each_block(values))
                self._write(b"".join([cipher.encrypt(nonce, own, None) for cipher, own in blocks]))
            advance(len(values))
        self._tensors.append(tensor)

    def close(self, opens: str | None, note: Callable[[bytes], DeliveryNote]) -> str:
        """`note` signs the hash of what has been written. Returns the whole file's SHA-256."""
        index = Index(
            sender=self._sender,
            shares=b"".join(self._shares),
            master_hash=_hash_of(self._master),
            opens=opens,
            files=tuple(self._files),
            tensors=tuple(self._tensors),
        ).to_bytes()
        self._write(index)
        signed = note(self._hash.digest()).to_bytes()
        self._write(signed + _LENGTHS.pack(len(index), len(signed)))
        return self._hash.hexdigest()

    def _write(self, content: bytes) -> None:
        self._hash.update(content)
        self._file.write(content)


@dataclass(frozen=True)
class Parcel:
    """A parcel whose note is signed and whose index adds up. No secret has touched it."""

    path: Path
    file: BinaryIO
    note: DeliveryNote
    index: Index
    signed_bytes: int

    @classmethod
    def read(cls, path: Path, file: BinaryIO) -> "Parcel":
        if file.read(len(FIRST_LINE)) != FIRST_LINE:
            raise FedsealError(f"{path} is not a parcel. `fedseal issue --request` makes one.")
        end = file.seek(0, 2) - _LENGTHS.size
        file.seek(max(end, 0))
        index_bytes, note_bytes = _LENGTHS.unpack(file.read().ljust(_LENGTHS.size, b"\xff"))
        body_bytes = end - index_bytes - note_bytes - len(FIRST_LINE)
        if index_bytes > MAX_INDEX_BYTES or note_bytes > MAX_NOTE_BYTES or body_bytes < 0:
            raise _damaged(path, "it is cut short")
        file.seek(end - index_bytes - note_bytes)
        try:
            index_content, content = (json.loads(file.read(n)) for n in (index_bytes, note_bytes))
        except (ValueError, RecursionError):
            raise _damaged(path, "its index cannot be read") from None
        subject = f"The parcel {path}"
        if isinstance(content, dict):
            require_known_version(content.get("version"), subject)
        note = validated(DeliveryNote, content, subject)
        if not note.is_signed_by(note.keeper):
            raise _damaged(path, "the keeper's signature does not match")
        index = validated(Index, index_content, subject)
        stored = sum(f.stored for f in index.files) + sum(t.stored() for t in index.tensors)
        if stored != body_bytes or index.copy_bytes > MAX_EXPANSION * end:
            raise _damaged(path, "its index does not match its size")
        return cls(path, file, note, index, end - note_bytes)

    def require_intact(self) -> None:
        """Damage on the way is found here, where the answer cannot depend on any bit."""
        digest = hashlib.sha256()
        self.file.seek(0)
        with stage("Checking the parcel (MB)", self.signed_bytes):
            for start in range(0, self.signed_bytes, _FRAME_BYTES):
                digest.update(self.file.read(min(_FRAME_BYTES, self.signed_bytes - start)))
                advance(_FRAME_BYTES)
        if digest.digest() != self.note.sha256:
            raise _damaged(self.path, "it does not match the hash that the keeper signed")


class Spoiled(Exception):
    """The keeper signed a parcel that does not open. Where it fails would tell the keeper a bit."""


class OpenParcel:
    """The recipient's version of each block. Call `require_whole` before using any of it."""

    def __init__(self, parcel: Parcel, choice: Choice) -> None:
        self._file, self._index, self._bits = parcel.file, parcel.index, choice.bits
        shares = split(self._index.shares)
        self._master, keys = choice.receive(self._index.sender, shares, parcel.note.request)
        if _hash_of(self._master) != self._index.master_hash:
            raise Spoiled
        self._ciphers = [AESGCM(key) for key in keys]
        self._is_spoiled = False

    def extract_files(self, folder: Path) -> None:
        """Pages of zeros become holes, so that the marked tensors take no room yet."""
        cipher, position = _cipher_of_files(self._master), len(FIRST_LINE)
        for place, packed in enumerate(self._index.files):
            (path := folder / packed.path).parent.mkdir(parents=True, exist_ok=True)
            self._file.seek(position)
            position += packed.stored
            with path.open("xb") as file:
                for number, start in enumerate(range(0, packed.size, _FRAME_BYTES)):
                    for offset, page in self._pages(cipher, _nonce(place, number)):
                        file.seek(start + offset)
                        file.write(page)
                file.truncate(packed.size)

    def tensors(self) -> Sequence[LazyTensor]:
        """In the order of the index."""
        piece = lru_cache(maxsize=2)(self._piece)  # a writer's ranges need not be our pieces

        def lazy(place: int, position: int) -> LazyTensor:
            def read_range(start: int, stop: int) -> Tensor:
                parts = []
                for first in range(start - start % PIECE_VALUES, stop, PIECE_VALUES):
                    values = piece(place, position, first // PIECE_VALUES)
                    parts.append(values[max(start - first, 0) : stop - first])
                return torch.cat(parts)

            packed = self._index.tensors[place]
            return LazyTensor.from_ranges(packed.shape, read_range, packed.type)

        position, tensors = len(FIRST_LINE) + sum(f.stored for f in self._index.files), []
        for place, packed in enumerate(self._index.tensors):
            tensors.append(lazy(place, position))
            position += packed.stored()
        return tensors

    def require_whole(self) -> None:
        if self._is_spoiled:
            raise Spoiled

    def _pages(self, cipher: AESGCM, nonce: bytes) -> Iterator[tuple[int, bytes]]:
        length = min(int.from_bytes(self._file.read(4), "little"), 2 * _FRAME_BYTES)
        try:
            plain = cipher.decrypt(nonce, self._file.read(length), None)
        except InvalidTag:
            raise Spoiled from None
        used = [page for page, is_used in enumerate(plain[:_PAGES_A_FRAME]) if is_used]
        for count, page in enumerate(used):
            start = _PAGES_A_FRAME + count * _PAGE_BYTES
            yield page * _PAGE_BYTES, plain[start : start + _PAGE_BYTES]

    def _piece(self, place: int, position: int, number: int) -> Tensor:
        packed, start = self._index.tensors[place], number * PIECE_VALUES
        count = min(PIECE_VALUES, math.prod(packed.shape) - start)
        self._file.seek(position + packed.stored(start))
        sealed = np.frombuffer(self._file.read(packed.stored(count)), np.uint8).reshape(
            2, BLOCKS, -1
        )
        blocks = np.zeros((BLOCKS, sealed.shape[2] - _TAG_BYTES), np.uint8)
        for block, (cipher, bit) in enumerate(zip(self._ciphers, self._bits)):
            try:
                blocks[block].data[:] = cipher.decrypt(
                    _nonce(place, number), sealed[bit, block].data, None
                )
            except InvalidTag:
                self._is_spoiled = True  # stopping here would let the time say where
        return torch.from_numpy(blocks).view(packed.type).T.reshape(-1)[:count]


def _bytes_of_each_block(values: Tensor) -> list[memoryview]:
    # NumPy transposes faster than PyTorch, but has no bfloat16.
    rows = by_block(values).view(torch.uint8).numpy().view(f"u{values.dtype.itemsize}")
    joined = rows.T.flatten().view(np.uint8).data
    length = len(joined) // BLOCKS
    return [joined[start : start + length] for start in range(0, len(joined), length)]


def _cipher_of_files(master: bytes) -> AESGCM:
    return AESGCM(derive_secret(master, "files of a parcel"))


def _hash_of(master: bytes) -> bytes:
    return derive_secret(master, "hash of a master key")


def _nonce(item: int, piece: int) -> bytes:
    return item.to_bytes(4) + piece.to_bytes(8)


def _damaged(path: Path, cause: str) -> FedsealError:
    return FedsealError(f"The parcel {path} is damaged or altered: {cause}. Fetch it again.")
