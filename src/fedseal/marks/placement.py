"""Where marks go: a private mark's layers, and the disjoint slices of the common mark."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from fedseal.errors import FedsealError
from fedseal.marks import expansion
from fedseal.marks.record import Bytes32, Record
from fedseal.marks.weight_mark import Segment, WeightMark
from fedseal.models.layout import Shapes
from fedseal.settings import MAX_BITS, MAX_CLIENTS

MIN_BITS = 20
"""Fewer cannot reach p ≤ 10⁻⁶ even when all match."""
USUAL_BITS = 100
_WEIGHTS_A_SLICE_BIT = 10
_MAX_SLICE_WEIGHTS = 1 << 28


def split_bits(bits: int, sizes: Sequence[int]) -> list[int]:
    """In proportion to the sizes, rounding down, with the rest to the last."""
    shares = [bits * size // sum(sizes) for size in sizes]
    return [*shares[:-1], bits - sum(shares[:-1])]


def _capacity(sizes: Sequence[int], bits_a_weight: float) -> int:
    return min(int(sum(sizes) * bits_a_weight), MAX_BITS)


def _spread(bits: int, sizes: Sequence[int], bits_a_weight: float) -> list[int]:
    """`split_bits`, but what a small last layer cannot hold passes to those with room."""
    shares = split_bits(bits, sizes)
    while shares[-1] > math.ceil(sizes[-1] * bits_a_weight):
        roomiest = max(range(len(sizes)), key=lambda at: sizes[at] * bits_a_weight - shares[at])
        shares[-1] -= 1
        shares[roomiest] += 1
    return shares


def private_mark(
    secret: bytes, layers: Shapes, bits: int | None, bits_a_weight: float
) -> WeightMark:
    sizes = [math.prod(shape) for shape in layers.values()]
    capacity = _capacity(sizes, bits_a_weight)
    bits = bits or max(min(USUAL_BITS, capacity), MIN_BITS)
    if bits > capacity:
        raise FedsealError(
            f"A mark of {bits} bits does not fit {', '.join(layers) or 'an empty head'}: the "
            f"capacity of {sum(sizes)} weights is {capacity} bits. Mark more layers, or lower "
            f"the bits (a verdict needs {MIN_BITS})."
        )
    most = max(4096, 4 * bits)  # more positions would only make the matrix large
    segments = []
    for (name, shape), size, share in zip(
        layers.items(), sizes, _spread(bits, sizes, bits_a_weight)
    ):
        if share:
            some = (
                expansion.distinct(secret, f"positions/{name}", most, size) if size > most else None
            )
            segments.append(_segment(name, shape, share, some))
    return WeightMark(secret=secret, segments=tuple(segments))


def _segment(name: str, shape: tuple[int, ...], bits: int, positions: np.ndarray | None) -> Segment:
    stored = None if positions is None else np.sort(positions).astype("<u4").tobytes()
    return Segment(tensor=name, shape=shape, bits=bits, positions=stored)


class Carrier(Record):
    """A tensor of the body, and how many of its weights and bits each slice has."""

    tensor: str
    shape: tuple[int, ...]
    weights: int = Field(ge=1)
    bits: int = Field(ge=1)


class CommonMark(Record):
    """The server's watermark. Each slice has its own secret, so it reveals no other."""

    secret: Bytes32
    clients: int = Field(ge=1, le=MAX_CLIENTS)
    carriers: tuple[Carrier, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _slices_fit(self) -> Self:
        used = [carrier.weights * self.clients for carrier in self.carriers]
        if any(count > math.prod(carrier.shape) for count, carrier in zip(used, self.carriers)):
            raise ValueError("the slices do not fit their tensors")
        if sum(used) > _MAX_SLICE_WEIGHTS or sum(c.bits for c in self.carriers) > MAX_BITS:
            raise ValueError(f"past the limit of {MAX_BITS} bits or {_MAX_SLICE_WEIGHTS} weights")
        return self

    @cached_property
    def slices(self) -> tuple[WeightMark, ...]:
        dealt = [
            expansion.distinct(
                self.secret, f"positions/{c.tensor}", c.weights * self.clients, math.prod(c.shape)
            ).reshape(self.clients, c.weights)
            for c in self.carriers
        ]
        return tuple(
            WeightMark(
                secret=expansion.derive_secret(self.secret, f"slice/{client}"),
                segments=tuple(
                    _segment(c.tensor, c.shape, c.bits, positions[client])
                    for c, positions in zip(self.carriers, dealt)
                ),
            )
            for client in range(self.clients)
        )


def common_mark(
    secret: bytes, layers: Shapes, clients: int, bits: int | None, bits_a_weight: float
) -> CommonMark:
    """Slices in the last of the layers, reaching back until each has room."""
    wanted = min(_WEIGHTS_A_SLICE_BIT * (bits or USUAL_BITS), _MAX_SLICE_WEIGHTS // clients)
    shares: dict[str, int] = {}
    for name in reversed(list(layers)):
        share = min(math.prod(layers[name]) // clients, wanted - sum(shares.values()))
        if share:
            shares = {name: share, **shares}
    shares = dict(sorted(shares.items(), key=lambda item: item[1]))
    sizes = list(shares.values())
    capacity = _capacity(sizes, bits_a_weight)
    bits = bits or max(min(USUAL_BITS, capacity), MIN_BITS)
    if bits > capacity:
        raise FedsealError(
            f"{clients} slices of {bits} bits do not fit the body: with {sum(sizes)} weights for "
            f"each, the capacity is {capacity} bits a slice. Use a larger body, fewer clients or "
            f"fewer slice bits (a verdict needs {MIN_BITS})."
        )
    carriers = [
        Carrier(tensor=name, shape=layers[name], weights=size, bits=share)
        for (name, size), share in zip(shares.items(), _spread(bits, sizes, bits_a_weight))
        if share
    ]
    return CommonMark(secret=secret, clients=clients, carriers=tuple(carriers))
