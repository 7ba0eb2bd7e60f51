"""Bits in weights. A bit is the sign of a keyed random projection: E·w > 0."""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional as F

from fedseal import expansion
from fedseal.models.layout import Shapes
from fedseal.records import Blob, Bytes32, Record, Shape, canonical
from fedseal.settings import MAX_BITS
from fedseal.watermarks.lora import Factors

MAX_MATRIX_CELLS = 1 << 28
_CACHE_BYTES = 64 << 20
_HINGE_MARGIN, _HINGE_WEIGHT = 0.1, 0.2  # FedIPR's
_LEAST_WEIGHT = 1e-3
_LEAST_LORA_WEIGHT = 5e-3  # B starts at zero, and its marks must outlast merging in bf16


class Segment(Record):
    """Some of a mark's bits, in one tensor or in the update of one LoRA adapter."""

    tensor: str
    shape: Shape
    bits: int = Field(ge=1, le=MAX_BITS)
    positions: Blob | None = None
    """Little-endian 32-bit indices into the flattened tensor; absent for all of it."""
    factors: Factors | None = None
    """Present when the tensor is an update. Its positions then share their rows and columns."""

    @model_validator(mode="after")
    def _positions_fit(self) -> Self:
        if min(self.shape, default=1) < 1 or self.size < 1:
            raise ValueError("empty segment")
        if self.positions and np.frombuffer(self.positions, "<u4").max() >= math.prod(self.shape):
            raise ValueError("a position lies outside its tensor")
        if self.factors and not self._is_grid():
            raise ValueError("the positions in an update do not form a grid")
        return self

    def _is_grid(self) -> bool:
        if len(self.shape) != 2 or not isinstance(index := self.index(), Tensor):
            return False
        rows, columns = self._grid()
        return len(rows) * len(columns) == len(index) and bool((index.diff() > 0).all())

    def _grid(self) -> tuple[Tensor, Tensor]:
        index = self.index()
        assert isinstance(index, Tensor)
        return (index // self.shape[1]).unique(), (index % self.shape[1]).unique()

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.positions is None else len(self.positions) // 4

    def index(self) -> Tensor | slice:
        if self.positions is None:
            return slice(None)
        return torch.from_numpy(np.frombuffer(self.positions, "<u4").astype(np.int64))

    def values(self, weights: Mapping[str, Tensor]) -> Tensor:
        if self.factors and self.tensor not in weights:
            return self.factors.product(weights, *self._grid()).flatten()
        return weights[self.tensor].reshape(-1)[self.index()].float()

    @property
    def moved(self) -> str:
        """The tensor that embedding changes."""
        return self.factors.b if self.factors else self.tensor

    def fits(self, shapes: Shapes) -> bool:
        if self.factors:
            return self.factors.fit(shapes, self.shape)
        return shapes.get(self.tensor) == self.shape

    def embed(self, weights: Mapping[str, Tensor], matrix: Tensor, signs: Tensor) -> None:
        """Make the smallest move that gives each projection its sign, with a margin."""
        values, tensor = self.values(weights).cpu(), weights[self.moved]
        if self.factors:
            rows, columns = self._grid()
            free, least = len(rows) * min(self.factors.rank, len(columns)), _LEAST_LORA_WEIGHT
        else:
            free, least = len(values), _LEAST_WEIGHT
        # 1.5 standard deviations of a projection, or less where that would make the weights grow.
        size = max(float(values.norm()), least * math.sqrt(free))
        margin = min(1.5, math.sqrt(free / (3 * self.bits))) * size
        lack = (margin - signs * (matrix @ values)).clamp(min=0)
        # Solving is the costly step, and a bit that has most of its margin is safe.
        if not lack.max() > margin / 4:
            return
        if self.factors:
            # A row of B changes one row of the update, so other clients' rows stay as they are.
            directions, effects = self.factors.basis(weights, columns)
            slopes = (matrix.unflatten(1, (len(rows), -1)) @ effects.T).flatten(1)
            move = _shortest(slopes, signs * lack).view(len(rows), -1) @ directions
            tensor[rows] = (tensor[rows].float().cpu() + move.view_as(tensor[rows])).to(tensor)
        else:
            tensor.view(-1)[self.index()] = (values + _shortest(matrix, signs * lack)).to(tensor)


def _shortest(matrix: Tensor, wanted: Tensor) -> Tensor:
    """The shortest vector whose product with the matrix is as wanted."""
    gram = matrix @ matrix.T
    gram.diagonal().add_(1e-4)  # two bits in four weights can be singular
    return torch.linalg.solve_ex(gram, wanted)[0] @ matrix


class _MatrixCache:
    """Matrices are expanded when needed, and only the most recent are kept."""

    def __init__(self) -> None:
        self._recent: OrderedDict[tuple[bytes, int], Tensor] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, seed: bytes, number: int, segment: Segment) -> Tensor:
        with self._lock:
            matrix = self._recent.pop((seed, number), None)
            if matrix is None:
                matrix = expansion.normal(seed, f"matrix/{number}", (segment.bits, segment.size))
                self._bytes += matrix.nbytes
            while self._bytes > _CACHE_BYTES and self._recent:
                self._bytes -= self._recent.popitem(last=False)[1].nbytes
            self._recent[seed, number] = matrix
            return matrix


_matrices = _MatrixCache()


class WeightMark(Record):
    secret: Bytes32
    segments: tuple[Segment, ...] = Field(min_length=1, max_length=MAX_BITS)

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        cells = sum(segment.bits * segment.size for segment in self.segments)
        if self.length > MAX_BITS or cells > MAX_MATRIX_CELLS:
            raise ValueError(f"past the limit of {MAX_BITS} bits or {MAX_MATRIX_CELLS} cells")
        return self

    @property
    def length(self) -> int:
        return sum(segment.bits for segment in self.segments)

    @cached_property
    def _seed(self) -> bytes:
        # Bound to the placement: otherwise a forger could pick positions to suit each bit in turn.
        return expansion.derive_secret(self.secret, canonical(self.plain(without={"secret"})))

    def fits(self, shapes: Shapes) -> bool:
        """Whether a model with these trained tensors can be given the mark."""
        return all(segment.fits(shapes) for segment in self.segments)

    def bits(self) -> Tensor:
        return expansion.bits(self._seed, "bits", self.length)

    def matrices(self) -> Iterator[tuple[Segment, Tensor]]:
        for number, segment in enumerate(self.segments):
            yield segment, _matrices.get(self._seed, number, segment)

    def projections(self, weights: Mapping[str, Tensor]) -> Tensor:
        parts = ((segment.values(weights), matrix) for segment, matrix in self.matrices())
        return torch.cat([matrix.to(values.device) @ values for values, matrix in parts])

    @torch.no_grad()
    def matches(self, weights: Mapping[str, Tensor]) -> int:
        return int(((self.projections(weights) > 0).cpu() == self.bits()).sum())

    def match_rate(self, weights: Mapping[str, Tensor]) -> float:
        return self.matches(weights) / self.length

    def loss(
        self, weights: Mapping[str, Tensor], bits: Tensor, kind: Literal["bce", "hinge"]
    ) -> Tensor:
        projections = self.projections(weights)
        wanted = bits.to(projections)
        if kind == "bce":
            return F.binary_cross_entropy_with_logits(projections, wanted)
        return _HINGE_WEIGHT * F.relu(_HINGE_MARGIN - projections * (2 * wanted - 1)).sum()

    @torch.no_grad()
    def project(self, weights: dict[str, Tensor], bits: Tensor | None = None) -> None:
        """Replace the marked tensors by the nearest ones in which every bit has its margin."""
        for name in {segment.moved for segment in self.segments}:
            weights[name] = weights[name].clone(memory_format=torch.contiguous_format)
        self.project_in_place(weights, bits)

    @torch.no_grad()
    def project_in_place(self, weights: Mapping[str, Tensor], bits: Tensor | None = None) -> None:
        signs = 2.0 * (self.bits() if bits is None else bits) - 1
        for (segment, matrix), sign in zip(
            self.matrices(), signs.split([segment.bits for segment in self.segments])
        ):
            segment.embed(weights, matrix, sign)
