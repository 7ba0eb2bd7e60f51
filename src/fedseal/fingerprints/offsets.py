"""The secret noise on a copy: standard normal values from AES-256 in counter mode.

Each value takes 32 bits of the stream. Sixteen pick a normal quantile, and sixteen add a uniform
step that fills the gaps between quantiles, because colluders could subtract their way to the
unmarked weights if offsets had few levels. Every operation is one that IEEE 754 rounds alike on
all machines. Issued copies depend on each byte of this: a change needs a new format version.
"""

import math
import threading
from functools import cache
from statistics import NormalDist

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from fedseal.expansion import derive_secret

_LEVELS = 1 << 16
_STEP_WIDTH = 0.25
_VALUES_PER_AES_BLOCK = 4
CHUNK = 1 << 15  # small enough that every intermediate array stays in the processor's cache
_CONVERTED_AT_ONCE = 4 * CHUNK
_ZEROS = memoryview(bytes(4 * CHUNK))


class _Scratch(threading.local):
    """Buffers for one chunk. Allocating them each time would double the cost."""

    def __init__(self) -> None:
        self.stream = bytearray(4 * CHUNK + 16)
        words = np.frombuffer(self.stream, "<i4")
        self.arrays: tuple[np.ndarray, ...] = (
            words,
            np.empty(CHUNK, np.intp),
            np.empty(CHUNK, np.float32),
        )


_scratch = _Scratch()


@cache
def _quantiles() -> np.ndarray:
    normal = NormalDist(sigma=math.sqrt(1 - _STEP_WIDTH**2 / 12))
    lower = [normal.inv_cdf((level + 0.5) / _LEVELS) for level in range(_LEVELS // 2)]
    return np.array(lower + [-value for value in reversed(lower)], np.float32)


def recipient_secret(keeper_secret: bytes, recipient: str) -> bytes:
    """One recipient's secret, which reveals neither the keeper's nor another recipient's."""
    return derive_secret(keeper_secret, f"recipient/{recipient}")


def commitment(recipient: str, secret: bytes) -> str:
    return derive_secret(secret, f"commitment/{recipient}").hex()


class NoiseStream:
    """The noise of one recipient on one tensor of one model, read from any position onwards."""

    def __init__(self, secret: bytes, model_id: str, tensor: str, start: int = 0) -> None:
        key = derive_secret(secret, f"offset/{model_id}/{tensor}")
        block, skipped = divmod(start, _VALUES_PER_AES_BLOCK)
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(block.to_bytes(16))).encryptor()
        self._cipher.update(bytes(4 * skipped))

    def fill(self, values: np.ndarray) -> None:
        """Write the next values into a flat float32 array."""
        for start in range(0, len(values), CHUNK):
            part = values[start : start + CHUNK]
            words, levels, steps = (array[: len(part)] for array in _scratch.arrays)
            self._cipher.update_into(_ZEROS[: 4 * len(part)], _scratch.stream)
            np.bitwise_and(words, _LEVELS - 1, out=levels)
            _quantiles().take(levels, out=part, mode="wrap")
            np.right_shift(words, 16, out=steps, casting="unsafe")
            steps *= np.float32(_STEP_WIDTH / _LEVELS)
            part += steps


def noise(secret: bytes, model_id: str, tensor: str, count: int, start: int = 0) -> Tensor:
    values = np.empty(count, np.float32)
    NoiseStream(secret, model_id, tensor, start).fill(values)
    return torch.from_numpy(values)


def with_offset(
    unmarked: Tensor, scale: float, stream: NoiseStream, is_relative: bool = False
) -> Tensor:
    """`unmarked + scale * noise` on the CPU, in the tensor's own precision.

    A relative offset is also multiplied by each unmarked value.
    """
    flat = unmarked.reshape(-1)
    copy = torch.empty_like(flat)
    # Two small buffers are reused, because fresh memory for a whole tensor costs more than noise.
    buffers = torch.from_numpy(np.empty((2, min(len(flat), _CONVERTED_AT_ONCE)), np.float32))
    for source, target in zip(flat.split(_CONVERTED_AT_ONCE), copy.split(_CONVERTED_AT_ONCE)):
        offset, original = buffers[0, : len(source)], buffers[1, : len(source)]
        values, unmarked_values = offset.numpy(), original.copy_(source).numpy()
        stream.fill(values)
        values *= np.float32(scale)
        if is_relative:
            values *= unmarked_values
        if flat.dtype == torch.float64:
            torch.add(source, offset, out=target)
        else:
            values += unmarked_values
            target.copy_(offset)
    return copy.view_as(unmarked)
