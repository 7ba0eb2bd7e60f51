"""A LoRA adapter's update BA, which survives when its factors are rotated, renamed or merged."""

import math
from collections.abc import Mapping

import torch
from pydantic import Field
from torch import Tensor

from fedseal.models.layout import Shapes
from fedseal.models.lora import PEFT, TORCHTUNE, lora_pairs
from fedseal.records import Record

UPDATE = ".lora_update"
"""Added to a layer's name, this names its update: a matrix of outputs by inputs."""
_RIDGE = 1e-3


class Factors(Record):
    """The names of the two tensors whose product is a layer's update, and their rank."""

    a: str
    b: str
    rank: int = Field(ge=1)

    @property
    def columns(self) -> int:
        """A row of the update has only `rank` free values, so this many columns stand for all."""
        return max(4 * self.rank, 16)

    def shapes(self, update: tuple[int, ...]) -> Shapes:
        """The factors' shapes as matrices."""
        return {self.a: (self.rank, update[1]), self.b: (update[0], self.rank)}

    def fit(self, shapes: Shapes, update: tuple[int, ...]) -> bool:
        own = self.shapes(update)
        return all(name in shapes and _as_matrix(shapes[name]) == own[name] for name in own)

    def product(self, weights: Mapping[str, Tensor], rows: Tensor, columns: Tensor) -> Tensor:
        """These cells of the update, scaled to the size of B's values. Gradients reach B alone."""
        return weights[self.b].flatten(1)[rows].float() @ self._a(weights, columns)[:, columns]

    def basis(self, weights: Mapping[str, Tensor], columns: Tensor) -> tuple[Tensor, Tensor]:
        """Directions for a row of B, and what each adds to `product` in these columns.

        They change the update equally and independently, so the shortest move along them is the
        smallest change to the model.
        """
        a = self._a(weights, columns).cpu()
        gram, identity = a @ a.T, torch.eye(len(a))
        gram = gram / gram.diagonal().mean().clamp(min=1) + _RIDGE * identity
        root = torch.linalg.cholesky_ex(gram)[0]
        directions = torch.linalg.solve_triangular(root, identity, upper=False)
        return directions, directions @ a[:, columns]

    def _a(self, weights: Mapping[str, Tensor], columns: Tensor) -> Tensor:
        a = weights[self.a].detach().flatten(1).float()
        return a * math.sqrt(len(a)) / a[:, columns].norm().clamp(min=1e-20)


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def adapters_in(layers: Shapes) -> dict[str, tuple[str, tuple[int, int], Factors]]:
    """For each tensor B that has its A among the layers: the update's name, shape and factors."""
    found = {}
    for pair in lora_pairs(layers, (PEFT, TORCHTUNE)):
        outputs, rank = _as_matrix(layers[pair.b])
        inner, inputs = _as_matrix(layers[pair.a])
        if inner == rank:
            factors = Factors(a=pair.a, b=pair.b, rank=rank)
            found[pair.b] = pair.layer + UPDATE, (outputs, inputs), factors
    return found
