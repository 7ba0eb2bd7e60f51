"""Refitting an unmarked model to a suspect's answers. The move that it takes is the direction."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.models.calls import Inputs
from fedseal.models.weights import Weights
from fedseal.randomness import generator
from fedseal.suspects.batches import count_of, rows_of, slices

_STEPS = 16
_DECOYS = 12
_LARGE_TABLE = 1 << 20
_NEW_HEAD_FREEDOM = 10.0


@dataclass(frozen=True)
class Block:
    """Some queries, and what their answers say about a model's outputs."""

    inputs: Inputs
    measure: Callable[[Tensor, slice], Tensor]
    """From some rows' outputs to numbers that the suspect makes zero, or for labels positive."""


class Refit(ABC):
    """A move away from the unmarked weights, in units of each tensor's offset."""

    def __init__(self, surrogate: Surrogate, probe: Inputs) -> None:
        self.surrogate, self.scales = surrogate, surrogate.scales
        # A few queries touch few rows of an embedding table, and its gradient costs most of all.
        for name, layer in surrogate.module.named_modules():
            is_large = isinstance(layer, torch.nn.Embedding) and layer.weight.numel() > _LARGE_TABLE
            if is_large and len(self.scales) > 2:
                self.scales.pop(f"{name}.weight", None)
        self.scales |= self._free_scales(probe)
        self.move = {name: torch.zeros_like(surrogate.weights[name]) for name in self.scales}

    @abstractmethod
    def add(self, block: Block) -> None: ...

    def weights(self) -> Weights:
        start = self.surrogate.weights
        return {name: start[name].addcmul(u, self.scales[name]) for name, u in self.move.items()}

    def direction(self) -> Weights:
        return self.surrogate.by_offset(self.move)

    def _free_scales(self, probe: Inputs) -> Weights:
        """Together, the tensors without an offset may change the outputs as much as those with."""
        names = [*self.scales, *self.surrogate.free]
        leaves = {name: self.surrogate.weights[name].detach().requires_grad_() for name in names}
        outputs = self.surrogate.run(probe, leaves)
        if not outputs.requires_grad:
            raise CannotCheck("The model given has no gradient. It must return scores, not labels.")
        signs = torch.randn(outputs.shape, generator=generator(0, "free scales"))
        found = gradient((outputs * signs).sum(), leaves)
        squares = {name: float(values.square().sum()) for name, values in found.items()}
        total = sum(float((found[n] * scale).square().sum()) for n, scale in self.scales.items())
        free = [name for name in self.surrogate.free if squares[name] > 0]
        heads = [name for name in free if name in self.surrogate.head]
        rest = [name for name in free if name not in heads]
        # One scale serves them all: a tensor with almost no gradient must not get a huge one.
        scales = dict.fromkeys(rest, total / (sum(squares[name] for name in rest) or 1))
        scales |= {name: _NEW_HEAD_FREEDOM * total / squares[name] for name in heads}
        device = self.surrogate.device
        return {name: torch.tensor(v**0.5, device=device) for name, v in scales.items()}


def gradient(value: Tensor, leaves: Weights, retain: bool = False) -> Weights:
    found = torch.autograd.grad(
        value, list(leaves.values()), retain_graph=retain, allow_unused=True, materialize_grads=True
    )
    return dict(zip(leaves, found))


class LeastSquaresRefit(Refit):
    """L-BFGS on each block of scores in turn. It follows the network's bends, at many passes."""

    def add(self, block: Block) -> None:
        across_queries, across_outputs = self._whitening(block)
        leaves = [move.requires_grad_() for move in self.move.values()]
        optimiser = torch.optim.LBFGS(
            leaves, 1, _STEPS, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
        )

        def error() -> Tensor:
            optimiser.zero_grad()
            loss = (
                (across_queries @ self._errors(block, self.weights()) @ across_outputs)
                .square()
                .sum()
            )
            loss.backward()
            return loss.detach()

        optimiser.step(error)
        self.move = {name: move.detach() for name, move in self.move.items()}

    def _errors(self, block: Block, weights: Weights) -> Tensor:
        parts = slices(count_of(block.inputs))
        run = self.surrogate.run
        return torch.cat([block.measure(run(rows_of(block.inputs, r), weights), r) for r in parts])

    @torch.no_grad()
    def _whitening(self, block: Block) -> tuple[Tensor, Tensor]:
        """Random offsets show which errors go together. Undoing that saves most of the steps."""
        weights, draw = self.weights(), generator(0, "decoys")

        def with_decoy() -> Weights:
            noise = {n: torch.randn(w.shape, generator=draw).to(w) for n, w in weights.items()}
            return {name: w + self.scales[name] * noise[name] for name, w in weights.items()}

        now = self._errors(block, weights)
        changes = torch.stack([self._errors(block, with_decoy()) - now for _ in range(_DECOYS)], 1)
        across_outputs = _whitener(changes.flatten(0, 1).T, 0.1)
        return _whitener((changes @ across_outputs).flatten(1), 0.3), across_outputs


def _whitener(samples: Tensor, damping: float) -> Tensor:
    """The inverse square root of the rows' damped covariance."""
    if not samples.isfinite().all():
        raise CannotCheck("The model given answers NaN or infinity on inputs like the examples.")
    variances, axes = torch.linalg.eigh(samples.double() @ samples.double().T)
    relative = variances.clamp_min(0) / (damping * variances.mean() + 1e-300)
    return ((axes * (relative + 1).rsqrt()) @ axes.T).float()
