"""A client's optimiser: SGD or AdamW, with FedProx's pull toward the model that it received.

FedProx: Li et al., Federated Optimization in Heterogeneous Networks.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import ConfigDict, Field
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fedseal.settings import Settings


class Optimisation(Settings):
    """The settings of local training."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    batch_size: int = Field(default=10, ge=1)
    """The number of examples in a step."""
    lr: float = Field(default=0.01, gt=0)
    """The learning rate."""
    momentum: float = Field(default=0.5, ge=0, lt=1)
    """SGD's momentum."""
    weight_decay: float = Field(default=0.0, ge=0)
    """The optimiser's weight decay."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """SGD or AdamW."""
    proximal: float = Field(default=0.0, ge=0)
    """FedProx's pull toward the model that was received."""


class LocalOptimiser:
    """Steps some parameters through one phase. FedProx pulls only those that are `shared`.

    It calls PyTorch's functional forms: the classes take as long as a small model's whole step.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        shared: Sequence[Tensor],
        settings: Optimisation,
        fused: bool,
    ) -> None:
        self._parameters, self._settings, self._fused = parameters, settings, fused
        # Most steps are smaller than bf16 can resolve, so they add up in a float32 copy.
        self._exact = [parameter.detach().float() for parameter in parameters]
        pulled = set(map(id, shared)) if settings.proximal else set()
        self._anchors = {
            at: self._exact[at].clone() for at, p in enumerate(parameters) if id(p) in pulled
        }
        self._velocity: dict[int, Tensor] = {}
        self._moments: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def step(self, loss: Tensor) -> None:
        if not loss.requires_grad:  # this batch did not pass through the part being trained
            return
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward()
        with torch.no_grad():
            gradients = {
                at: self._gradient(at, parameter.grad)
                for at, parameter in enumerate(self._parameters)
                if parameter.grad is not None
            }
            if gradients and self._settings.optimizer == "adamw":
                self._adamw(gradients)
            elif gradients:
                self._descend(gradients)
            for parameter, exact in zip(self._parameters, self._exact):
                if parameter.dtype != exact.dtype:
                    parameter.copy_(exact)

    def _gradient(self, at: int, gradient: Tensor) -> Tensor:
        gradient = gradient.to_dense().float()
        if at in self._anchors:
            gradient.add_(self._exact[at] - self._anchors[at], alpha=self._settings.proximal)
        return gradient

    def _adamw(self, gradients: dict[int, Tensor]) -> None:
        for at in gradients.keys() - self._moments.keys():
            like = self._exact[at]
            steps = torch.zeros((), device=like.device if self._fused else None)
            self._moments[at] = torch.zeros_like(like), torch.zeros_like(like), steps
        means, squares, counts = map(list, zip(*(self._moments[at] for at in gradients)))
        adamw(
            [self._exact[at] for at in gradients],
            list(gradients.values()),
            means,
            squares,
            [],
            counts,
            fused=self._fused,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._settings.lr,
            weight_decay=self._settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _descend(self, gradients: dict[int, Tensor]) -> None:
        settings = self._settings
        if settings.momentum:
            for at in gradients.keys() - self._velocity.keys():
                self._velocity[at] = torch.zeros_like(self._exact[at])
        sgd(
            [self._exact[at] for at in gradients],
            list(gradients.values()),
            [self._velocity.get(at) for at in gradients],
            fused=self._fused,
            foreach=False if self._fused else None,
            weight_decay=settings.weight_decay,
            momentum=settings.momentum,
            lr=settings.lr,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )
