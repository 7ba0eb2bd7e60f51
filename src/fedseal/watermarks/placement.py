"""Where marks go: a private mark's layers, and the disjoint slices of the common mark."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from fedseal import expansion
from fedseal.errors import FedsealError
from fedseal.models.layout import Shapes
from fedseal.models.lora import is_in_adapted_layer
from fedseal.records import Bytes32, Record, Shape
from fedseal.settings import MAX_BITS, MAX_CLIENTS
from fedseal.statistics import CONCLUSIVE_BITS
from fedseal.watermarks import lora
from fedseal.watermarks.weight_mark import MAX_MATRIX_CELLS, Segment, WeightMark

MIN_BITS = 20
"""Fewer cannot reach p ≤ 10⁻⁶ even when all match."""
USUAL_BITS = 100
_NEEDED_BITS = f"A verdict needs {MIN_BITS} bits, and a conclusive one {CONCLUSIVE_BITS}."
_WEIGHTS_A_SLICE_BIT = 10
_MAX_SLICE_WEIGHTS = 1 << 28
_LONGEST_STABLE_DRAW = 1 << 22  # up to here, a longer draw begins with the shorter one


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


@dataclass(frozen=True)
class _Site:
    """Where bits can go: a tensor's single weights, or the whole rows of an adapter's update."""

    tensor: str
    shape: tuple[int, ...]
    factors: lora.Factors | None = None

    @property
    def units(self) -> int:
        return self.shape[0] if self.factors else math.prod(self.shape)

    @property
    def weights_a_unit(self) -> int:
        return min(self.factors.rank, self.shape[1]) if self.factors else 1

    def drawn(self, secret: bytes, count: int) -> np.ndarray:
        return expansion.distinct(secret, f"positions/{self.tensor}", count, self.units)

    def segment(self, secret: bytes, bits: int, units: np.ndarray | None) -> Segment:
        if self.factors:
            rows = np.arange(self.units) if units is None else units
            width = self.shape[1]
            count = min(self.factors.columns, width)
            columns = expansion.distinct(secret, f"columns/{self.tensor}", count, width)
            units = (rows[:, None] * width + columns).ravel()
        stored = None if units is None else np.sort(units).astype("<u4").tobytes()
        return Segment(
            tensor=self.tensor, shape=self.shape, bits=bits, positions=stored, factors=self.factors
        )


def _sites(layers: Shapes, in_updates: bool) -> list[_Site]:
    adapters = lora.adapters_in(layers) if in_updates else {}
    replaced = {factors.a for _, _, factors in adapters.values()}
    if adapters:  # a mark in any other part of an adapter would be lost in merging
        replaced |= {name for name in layers if is_in_adapted_layer(name) and name not in adapters}
    return [
        _Site(*adapters.get(name, (name, shape)))
        for name, shape in layers.items()
        if name not in replaced
    ]


def private_mark(
    secret: bytes,
    layers: Shapes,
    bits: int | None,
    bits_a_weight: float,
    in_updates: bool = True,
    remedy: str = "Widen these layers",
) -> WeightMark:
    """Without `in_updates`, an adapter's factors are marked like any other tensor.

    `remedy` says how to get more room, if the mark does not fit.
    """
    sites = _sites(layers, in_updates)
    sizes = [site.units * site.weights_a_unit for site in sites]
    capacity = _capacity(sizes, bits_a_weight)
    bits = bits or max(min(USUAL_BITS, capacity), MIN_BITS)
    if bits > capacity:
        fewer = (
            f", or set robwe.bits (bits= in Python) to {capacity}" if capacity >= MIN_BITS else ""
        )
        raise FedsealError(
            f"A mark of {bits} bits does not fit {', '.join(layers) or 'an empty head'}: the "
            f"capacity of {sum(sizes)} weights is {capacity} bits. {remedy}{fewer}. {_NEEDED_BITS}"
        )
    segments = []
    for site, share in zip(sites, _spread(bits, sizes, bits_a_weight)):
        if share:
            # More positions would only make the matrix large.
            most = max(max(4096, 4 * bits) // site.weights_a_unit, 1)
            some = site.drawn(secret, most) if site.units > most else None
            segments.append(site.segment(secret, share, some))
    return WeightMark(secret=secret, segments=tuple(segments))


class Carrier(Record):
    """A tensor or an adapter of the body, and how many of its weights and bits each slice has."""

    tensor: str
    shape: Shape
    weights: int = Field(ge=1)
    bits: int = Field(ge=1)
    factors: lora.Factors | None = None

    @model_validator(mode="after")
    def _has_whole_rows(self) -> Self:
        if self.factors and (len(self.shape) != 2 or min(self.shape) < 1 or not self.units):
            raise ValueError("a slice has no row of its update")
        return self

    @property
    def site(self) -> _Site:
        return _Site(self.tensor, self.shape, self.factors)

    @property
    def units(self) -> int:
        return self.weights // self.site.weights_a_unit

    def late_units(self, secret: bytes, client: int) -> np.ndarray:
        """Unused units while they last, and then a few from every other slice."""
        end = (client + 1) * self.units
        if end <= min(self.site.units, _LONGEST_STABLE_DRAW):
            return self.site.drawn(secret, end)[-self.units :]
        return self.site.drawn(expansion.derive_secret(secret, f"late/{client}"), self.units)


class CommonMark(Record):
    """The server's watermark. Each slice has its own secret, so it reveals no other."""

    secret: Bytes32
    clients: int = Field(ge=1, le=MAX_CLIENTS)
    carriers: tuple[Carrier, ...] = Field(min_length=1, max_length=MAX_BITS)

    @model_validator(mode="after")
    def _slices_fit(self) -> Self:
        used = [carrier.weights * self.clients for carrier in self.carriers]
        if any(carrier.units * self.clients > carrier.site.units for carrier in self.carriers):
            raise ValueError("the slices do not fit their tensors")
        if sum(used) > _MAX_SLICE_WEIGHTS or sum(c.bits for c in self.carriers) > MAX_BITS:
            raise ValueError(f"past the limit of {MAX_BITS} bits or {_MAX_SLICE_WEIGHTS} weights")
        return self

    @cached_property
    def slices(self) -> tuple[WeightMark, ...]:
        """Those of the clients that the federation began with."""
        dealt = [
            c.site.drawn(self.secret, c.units * self.clients).reshape(self.clients, c.units)
            for c in self.carriers
        ]
        return tuple(self._slice_in(n, [units[n] for units in dealt]) for n in range(self.clients))

    @cached_property
    def _late_slices(self) -> dict[int, WeightMark]:
        return {}

    def slice(self, client: int) -> WeightMark:
        """Any client's slice. One who joins late moves no other, and leaves this record as is."""
        if not 0 <= client < MAX_CLIENTS:
            raise FedsealError(f"Clients are numbered 0 to {MAX_CLIENTS - 1}, not {client}.")
        if client < self.clients:
            return self.slices[client]
        if client not in self._late_slices:
            units = [carrier.late_units(self.secret, client) for carrier in self.carriers]
            self._late_slices[client] = self._slice_in(client, units)
        return self._late_slices[client]

    def _slice_in(self, client: int, units: list[np.ndarray]) -> WeightMark:
        secret = expansion.derive_secret(self.secret, f"slice/{client}")
        segments = (c.site.segment(secret, c.bits, own) for c, own in zip(self.carriers, units))
        return WeightMark(secret=secret, segments=tuple(segments))


def common_mark(
    secret: bytes, layers: Shapes, clients: int, bits: int | None, bits_a_weight: float
) -> CommonMark:
    """Slices in the last of the layers, reaching back until each has room."""
    wanted = min(_WEIGHTS_A_SLICE_BIT * (bits or USUAL_BITS), _MAX_SLICE_WEIGHTS // clients)
    sites = _sites(layers, in_updates=True)
    for factors in filter(None, (site.factors for site in sites)):
        cells_a_row = factors.columns * (bits or USUAL_BITS)
        wanted = min(wanted, MAX_MATRIX_CELLS // cells_a_row * factors.rank)
    shares: dict[_Site, int] = {}
    for site in reversed(sites):
        needed = max(wanted - sum(shares.values()), 0) // site.weights_a_unit
        needed = needed if shares else max(needed, 1)  # one row may be more than a slice needs
        if units := min(site.units // clients, needed):
            shares = {site: units * site.weights_a_unit, **shares}
    shares = dict(sorted(shares.items(), key=lambda item: item[1]))
    sizes = list(shares.values())
    capacity = _capacity(sizes, bits_a_weight)
    bits = bits or max(min(USUAL_BITS, capacity), MIN_BITS)
    if bits > capacity:
        raise FedsealError(
            f"{clients} slices of {bits} bits do not fit the body: with {sum(sizes)} weights for "
            f"each, the capacity is {capacity} bits a slice. Use a larger model or fewer "
            "clients, name fewer layers in model.head or more in robwe.slice_layers, or lower "
            f"robwe.slice_bits (head=, slice_layers= and slice_bits= in Python). {_NEEDED_BITS}"
        )
    carriers = [
        Carrier(
            tensor=site.tensor, shape=site.shape, weights=size, bits=share, factors=site.factors
        )
        for (site, size), share in zip(shares.items(), _spread(bits, sizes, bits_a_weight))
        if share
    ]
    return CommonMark(secret=secret, clients=clients, carriers=tuple(carriers))
