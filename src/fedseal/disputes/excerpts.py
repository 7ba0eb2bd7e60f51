"""Some pieces of a large unmarked model, with what shows that they belong to its hash.

An excerpt is stored as tensors. `index` is JSON with each tensor's type, its shape and the hash of
its pieces' hashes, from which the model's hash follows. A tensor of which pieces are held also has
`hashes/NAME` for all its pieces, and `places/NAME` and `values/NAME` for those that are held.
"""

import hashlib
import json
import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, NoReturn

import torch
from pydantic import Field, TypeAdapter
from torch import Tensor

from fedseal.disputes.grounds import SHA256
from fedseal.errors import CannotCheck
from fedseal.fingerprints.digests import (
    HASHED_VALUES,
    Digests,
    checked_when_read,
    pieces_of,
    tensor_hash,
)
from fedseal.fingerprints.marking import model_hash
from fedseal.fingerprints.sampling import Blocks
from fedseal.fingerprints.stored_models import as_bytes
from fedseal.formats.files.ranges import bytes_of
from fedseal.formats.files.safetensors_file import DTYPES
from fedseal.formats.lazy_weights import Entries, LazyTensor, LazyWeights, in_memory

_MOST_LISTED_BYTES = 32 << 20
_LARGEST_TENSOR = 1 << 34
_TYPES = {str(dtype): dtype for dtype in DTYPES.values()}
_Shape = Annotated[
    tuple[Annotated[int, Field(ge=0, le=_LARGEST_TENSOR)], ...], Field(max_length=16)
]
_INDEX = TypeAdapter(dict[str, tuple[str, _Shape, Annotated[str, Field(pattern=SHA256)]]])
_LACKING = "The claim lacks a piece of its unmarked model that the test needs."


def excerpt_of(weights: LazyWeights, digests: Digests, blocks: Blocks) -> LazyWeights:
    """The stored form of the pieces in which these blocks lie."""
    index = {
        name: [str(entry.dtype), entry.shape, hashlib.sha256(digests.pieces[name]).hexdigest()]
        for name, entry in sorted(weights.entries.items())
    }
    stored = {"index": in_memory(as_bytes(json.dumps(index, separators=(",", ":")).encode()))}
    for name, own in blocks.items():
        places = sorted({piece for block in own for piece in pieces_of(block)})
        stored[f"hashes/{name}"] = in_memory(as_bytes(digests.pieces[name]))
        stored[f"places/{name}"] = in_memory(torch.tensor(places))
        stored[f"values/{name}"] = _end_to_end(weights.entries[name], places)
    return LazyWeights(stored, must_be_finite=False)


def _end_to_end(entry: LazyTensor, places: list[int]) -> LazyTensor:
    def read_range(start: int, stop: int) -> Tensor:
        wanted, read = pieces_of(range(start, stop)), entry.ranges()
        pieces = [read(*_bounds(place, entry.size)) for place in places[wanted.start : wanted.stop]]
        first = wanted.start * HASHED_VALUES
        return torch.cat(pieces)[start - first : stop - first]

    size = sum(len(range(*_bounds(place, entry.size))) for place in places)
    return LazyTensor.from_ranges((size,), read_range, entry.dtype)


def _bounds(piece: int, size: int) -> tuple[int, int]:
    return piece * HASHED_VALUES, min((piece + 1) * HASHED_VALUES, size)


def open_excerpt(stored: LazyWeights, sha256: str) -> LazyWeights:
    """The model with all its names and shapes. Only the pieces that are held can be read.

    Raises:
        ValueError, KeyError, CannotCheck: Something in it does not match the hash.
    """
    entries: Entries = {}
    for name, (dtype, shape, of_pieces) in _INDEX.validate_json(_listed(stored, "index")).items():
        if math.prod(shape) > _LARGEST_TENSOR:
            raise ValueError("a tensor is too large")
        entry = LazyTensor.from_ranges(shape, _lacking, _TYPES[dtype])
        entry = replace(entry, digest=tensor_hash(entry.dtype, shape, of_pieces))
        entries[name] = (
            _held(stored, name, entry, of_pieces) if f"places/{name}" in stored else entry
        )
    held = sum(f"places/{name}" in stored for name in entries)
    hashes = {name: str(entry.digest) for name, entry in entries.items()}
    if model_hash(hashes) != sha256 or len(stored) != 1 + 3 * held:
        raise ValueError("the index does not match the model's hash")
    return LazyWeights(entries, must_be_finite=False)


def _held(stored: LazyWeights, name: str, entry: LazyTensor, of_pieces: str) -> LazyTensor:
    hashes, values = _listed(stored, f"hashes/{name}"), stored.entries[f"values/{name}"]
    places = memoryview(_listed(stored, f"places/{name}")).cast("q").tolist()
    count = len(pieces_of(range(entry.size)))
    is_in_order = all(0 <= a < b for a, b in zip(places, [*places[1:], count]))
    if hashlib.sha256(hashes).hexdigest() != of_pieces or not is_in_order:
        raise ValueError("the pieces' hashes do not match the index")
    size = sum(len(range(*_bounds(place, entry.size))) for place in places)
    if (values.dtype, values.shape) != (entry.dtype, (size,)):
        raise ValueError("the pieces do not match the index")

    def read_pieces(start: int, stop: int) -> Tensor:
        wanted = pieces_of(range(start, stop))
        first = bisect_left(places, wanted.start)
        if places[first : first + len(wanted)] != list(wanted[: len(places) + 1]):
            raise CannotCheck(_LACKING)
        return values.ranges()(first * HASHED_VALUES, first * HASHED_VALUES + stop - start)

    checked = checked_when_read(entry, read_pieces, hashes, "A piece does not match its hash.")
    for place in places:
        checked.ranges()(*_bounds(place, entry.size))
    return checked


def _listed(stored: LazyWeights, name: str) -> bytes:
    if stored.entries[name].nbytes > _MOST_LISTED_BYTES:
        raise ValueError("a list is too long")
    return bytes(bytes_of(stored[name]))


def _lacking(_start: int, _stop: int) -> NoReturn:
    raise CannotCheck(_LACKING)


def require_blocks(weights: Mapping[str, Tensor], blocks: Blocks) -> None:
    """A claimant who could leave pieces out could choose what is tested."""
    lazy = LazyWeights.unchecked(weights)
    for name, own in blocks.items():
        for block in own:
            lazy.ranges(name)(block.start, block.stop)
