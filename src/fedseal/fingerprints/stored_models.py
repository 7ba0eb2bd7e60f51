"""The files of a keeper's unmarked model: its weights and, if it is large, its pieces' hashes."""

from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError

from fedseal.errors import FedsealError, first_line
from fedseal.fingerprints.digests import (
    Digests,
    checked_when_read,
    digests_matching,
    with_digests,
)
from fedseal.formats.files.ranges import bytes_of
from fedseal.formats.files.safetensors_file import open_tensors, write_tensors
from fedseal.formats.lazy_weights import LazyWeights, in_memory
from fedseal.progress import stage
from fedseal.storage import atomic_file, metadata_of

_LARGEST_CHECKED_AT_ONCE = 1 << 25


def pieces_path(model: Path) -> Path:
    return model.with_suffix(".pieces")


def store_model(path: Path, weights: LazyWeights, digests: Digests) -> None:
    storing = stage("Storing the model (million weights)", weights.size)
    with storing, atomic_file(path, secret=True) as file:
        write_tensors(file, weights.entries, metadata_of({}))
    if digests.pieces:
        with atomic_file(pieces_path(path), secret=True) as file:
            hashes = {name: in_memory(as_bytes(own)) for name, own in digests.pieces.items()}
            write_tensors(file, hashes, metadata_of({}))


def as_bytes(content: bytes) -> torch.Tensor:
    """As a tensor, which is how a safetensors file holds them."""
    if not content:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def open_unchecked(path: Path) -> LazyWeights:
    try:
        return open_tensors(path)[0]
    except (OSError, SafetensorError) as error:
        raise FedsealError(
            f"The unmarked model {path} is missing or damaged ({first_line(error)}). "
            "Restore it from a copy."
        ) from None


def open_checked(path: Path, sha256: str) -> tuple[LazyWeights, Digests]:
    """No value is given out unchecked. A large model's pieces are checked as they are read."""
    weights = open_unchecked(path)
    if_damaged = (
        f"The unmarked model {path} is damaged: it does not match its hash. Restore it from a copy."
    )
    is_large = weights.size > _LARGEST_CHECKED_AT_ONCE
    if is_large and (digests := _stored_digests(path, weights, sha256)):
        entries = {
            name: checked_when_read(entry, entry.ranges(), digests.pieces[name], if_damaged)
            for name, entry in with_digests(weights, digests).entries.items()
        }
        return LazyWeights(entries, must_be_finite=False), digests
    if (digests := digests_matching(weights, sha256)) is None:
        raise FedsealError(if_damaged)
    return with_digests(weights, digests), digests


def _stored_digests(path: Path, weights: LazyWeights, sha256: str) -> Digests | None:
    """They only save time, so the model is hashed again if they are lost."""
    with suppress(OSError, SafetensorError, FedsealError, KeyError):
        stored = open_tensors(pieces_path(path))[0]
        digests = Digests.of_pieces(weights, {n: bytes(bytes_of(stored[n])) for n in weights})
        if digests.sha256 == sha256:
            return digests
    return None
