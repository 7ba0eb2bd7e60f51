"""Everything secret is expanded from 256 bits by SHAKE-256, so it reads the same everywhere.

Stored keys depend on each byte of this: a change needs a new format version.
"""

import hashlib
import math
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

SECRET_BYTES = 32
MAX_POOL = 1 << 22
# A standard normal quantile for each byte, rounded so that no maths library can disagree.
_NORMAL = torch.tensor(
    [round(1024 * NormalDist().inv_cdf((byte + 0.5) / 256)) / 1024 for byte in range(256)]
)


def stream(secret: bytes, label: str, length: int) -> bytes:
    return hashlib.shake_256(b"fedseal 1\0" + secret + label.encode()).digest(length)


def derive_secret(secret: bytes, label: str) -> bytes:
    return stream(secret, f"secret/{label}", SECRET_BYTES)


def _bytes(secret: bytes, label: str, shape: tuple[int, ...]) -> Tensor:
    content = bytearray(stream(secret, label, math.prod(shape)))
    return torch.frombuffer(content, dtype=torch.uint8).view(shape)


def _words(secret: bytes, label: str, count: int) -> np.ndarray:
    return np.frombuffer(stream(secret, label, 8 * count), "<u8")


def bits(secret: bytes, label: str, count: int) -> Tensor:
    return _bytes(secret, label, (count,)) % 2 == 1


def normal(secret: bytes, label: str, shape: tuple[int, ...]) -> Tensor:
    return _NORMAL.index_select(0, _bytes(secret, label, shape).flatten().int()).view(shape)


def uniform(secret: bytes, label: str, shape: tuple[int, ...]) -> Tensor:
    return _bytes(secret, label, shape) / 255


def integers(secret: bytes, label: str, count: int, below: int) -> Tensor:
    return torch.from_numpy((_words(secret, label, count) % np.uint64(below)).astype(np.int64))


def distinct(secret: bytes, label: str, count: int, below: int) -> np.ndarray:
    """Different integers in a keyed order. From a huge range, only every n-th can be drawn."""
    pool = min(below, max(count, MAX_POOL))
    return np.argsort(_words(secret, label, pool), kind="stable")[:count] * (below // pool)
