"""The hash of an unmarked model. That of a large one lets any piece of it be checked alone.

It seeds the offsets, so a piece that matches it was fixed before its noise was known.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.fingerprints.marking import model_hash, tensor_hashes
from fedseal.formats.files.ranges import bytes_of
from fedseal.formats.lazy_weights import LazyTensor, LazyWeights, ReadRange
from fedseal.progress import advance, stage

HASHED_VALUES = 1 << 14
"""The values in each piece of a tensor but its last."""
HASH_BYTES = 32
_LARGEST_HASHED_WHOLE = 1 << 21


@dataclass(frozen=True)
class Digests:
    """The hashes from which a model's own is made."""

    tensors: Mapping[str, str]
    pieces: Mapping[str, bytes]
    """For each tensor, the SHA-256 of each piece in turn. Empty if tensors were hashed whole."""

    @property
    def sha256(self) -> str:
        return model_hash(self.tensors)

    @staticmethod
    def of_pieces(weights: LazyWeights, pieces: Mapping[str, bytes]) -> "Digests":
        tensors = {
            name: tensor_hash(entry.dtype, entry.shape, hashlib.sha256(pieces[name]).hexdigest())
            for name, entry in weights.entries.items()
        }
        return Digests(tensors, pieces)


def tensor_hash(dtype: torch.dtype | None, shape: tuple[int, ...], of_pieces: str) -> str:
    return hashlib.sha256(f"pieces {dtype} {list(shape)} {of_pieces}".encode()).hexdigest()


def digests_of(
    weights: LazyWeights, inspect: Callable[[str, Tensor], None] | None = None
) -> Digests:
    """`inspect` is shown all the values on the way, so that they are read only once."""
    if weights.size <= _LARGEST_HASHED_WHOLE:
        if inspect:
            for name in weights:
                inspect(name, weights[name])
        return whole_digests(weights)
    pieces = {}
    with stage("Hashing the model (million weights)", weights.size):
        for name, entry in weights.entries.items():
            hashes = []
            for values in entry.pieces():
                if inspect:
                    inspect(name, values)
                hashes.append(_hashes_of(values))
                advance(len(values))
            pieces[name] = b"".join(hashes)
    return Digests.of_pieces(weights, pieces)


def whole_digests(weights: LazyWeights) -> Digests:
    """Those of a small model, and of any that fedseal 0.2 issued."""
    with stage("Hashing the model (million weights)", weights.size):
        return Digests(tensor_hashes(weights), {})


def digests_matching(weights: LazyWeights, sha256: str) -> Digests | None:
    """Reads the whole model. None if the hash is not its own, in either form."""
    digests = digests_of(weights)
    if digests.sha256 != sha256 and digests.pieces:
        digests = whole_digests(weights)
    return digests if digests.sha256 == sha256 else None


def with_digests(weights: LazyWeights, digests: Digests) -> LazyWeights:
    entries = {n: replace(entry, digest=digests.tensors[n]) for n, entry in weights.entries.items()}
    return LazyWeights(entries, must_be_finite=False)


def checked_when_read(
    entry: LazyTensor, read_pieces: ReadRange, hashes: bytes, if_damaged: str
) -> LazyTensor:
    """The entry, read in whole pieces by this function. Each piece is hashed."""

    def read_range(start: int, stop: int) -> Tensor:
        pieces = pieces_of(range(start, stop))
        first = pieces.start * HASHED_VALUES
        values = read_pieces(first, min(pieces.stop * HASHED_VALUES, entry.size))
        if _hashes_of(values) != hashes[pieces.start * HASH_BYTES : pieces.stop * HASH_BYTES]:
            raise CannotCheck(if_damaged)
        return values[start - first : stop - first]

    checked = LazyTensor.from_ranges(entry.shape, read_range, entry.dtype)
    return replace(checked, digest=entry.digest)


def pieces_of(values: range) -> range:
    """The numbers of the pieces in which these values lie."""
    return range(values.start // HASHED_VALUES, -(-values.stop // HASHED_VALUES))


def _hashes_of(values: Tensor) -> bytes:
    content, step = bytes_of(values), HASHED_VALUES * values.element_size()
    starts = range(0, len(content), step)
    return b"".join(hashlib.sha256(content[start : start + step]).digest() for start in starts)
