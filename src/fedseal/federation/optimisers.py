"""A client's optimiser: SGD or AdamW, with FedProx's pull toward the model that it received.

FedProx: Li et al., Federated Optimization in Heterogeneous Networks.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.optim.sgd import sgd

from fedseal.settings import Settings


class Optimisation(Settings):
    """The settings of local training."""

    batch_size: int = Field(default=10, ge=1)
    lr: float = Field(default=0.01, gt=0)
    momentum: float = Field(default=0.5, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)
    optimizer: Literal["sgd", "adamw"] = "sgd"
    proximal: float = Field(default=0.0, ge=0)


class LocalOptimiser:
    """Steps some parameters through one phase. FedProx pulls only those that are `shared`."""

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
        self._adamw = None
        if settings.optimizer == "adamw":
            self._adamw = torch.optim.AdamW(
                self._exact, settings.lr, weight_decay=settings.weight_decay, fused=fused
            )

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
            if self._adamw:
                for at, exact in enumerate(self._exact):
                    exact.grad = gradients.get(at)
                self._adamw.step()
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

    def _descend(self, gradients: dict[int, Tensor]) -> None:
        """The functional form, because the class takes as long as a small model's whole step."""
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
