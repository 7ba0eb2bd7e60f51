"""How a model is dealt into blocks, and the two versions of each.

Value i of every flattened tensor is in block i mod 248, so that no layer holds a block alone.
Version b is `w + a * (n + (2b - 1) * m)`, where n is the recipient's usual noise, and m a second
noise that is seeded by its request. Each has half of the variance of an ordinary copy's noise.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.expansion import derive_secret
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.offsets import NoiseStream, noise
from fedseal.parcels.protocol import BLOCKS


def parcel_marking(ordinary: Marking, number: int) -> Marking:
    """The marking of each recipient's first parcel of a model, or of its second, and so on.

    Each has another id, and so other noises. If two copies shared their usual noise, their holder
    could change the second noise alone, and scramble its bits.
    """
    scales = {name: float(f"{scale / math.sqrt(2):.3g}") for name, scale in ordinary.scales.items()}
    return replace(ordinary, scales=scales, parcel=number)


def second_secret(secret: bytes, request: bytes) -> bytes:
    """Ties the second noise to one request, so that no other request's bits can be read in it."""
    return derive_secret(secret, f"second noise/{request.hex()}")


class Noises:
    """The two noises of one request on one model."""

    def __init__(self, marking: Marking, secret: bytes, request: bytes) -> None:
        self._marking, self._secrets = marking, (secret, second_secret(secret, request))
        self._buffer = torch.empty(3, 0)

    def at(self, tensor: str, start: int, count: int) -> list[Tensor]:
        return [noise(secret, self._marking.id, tensor, count, start) for secret in self._secrets]

    def versions(self, tensor: str, start: int, unmarked: Tensor) -> tuple[Tensor, Tensor]:
        """Both versions of some values of a flattened tensor, in their own type."""
        # One buffer is reused, because fresh memory for each piece costs as much as a noise.
        if self._buffer.shape[1] < len(unmarked):
            self._buffer = torch.empty(3, len(unmarked), dtype=torch.float32, device="cpu")
        usual, second, original = self._buffer[:, : len(unmarked)]
        amplitudes = self._marking.amplitudes(tensor, original.copy_(unmarked))
        for secret, values in zip(self._secrets, (usual, second)):
            NoiseStream(secret, self._marking.id, tensor, start).fill(values.numpy())
            values.mul_(amplitudes)
        if unmarked.dtype == torch.float64:
            return unmarked + usual - second, unmarked + usual + second
        middle = usual.add_(original)
        zero, one = torch.sub(middle, second, out=original), middle.add_(second)
        return zero.to(unmarked.dtype, copy=True), one.to(unmarked.dtype, copy=True)


def by_block(values: Tensor, start: int = 0) -> Tensor:
    """Values from `start` onwards with a column for each block, and zeros to fill the rows."""
    before = start % BLOCKS
    after = -(before + len(values)) % BLOCKS
    return (F.pad(values, (before, after)) if before or after else values).view(-1, BLOCKS)
