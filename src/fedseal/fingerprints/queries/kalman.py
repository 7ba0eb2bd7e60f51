"""A Kalman filter over the weights, with the network taken as linear around the unmarked model.

It needs one gradient for each number that it is told, so it suits labels and large models. It also
tracks what is still unknown, which a label needs to be weighed. Gradients are folded into short
sketches with random signs, which keeps their inner products.
"""

import math

import torch
from torch import Tensor
from torch.linalg import cholesky, solve_triangular
from torch.nn import functional as F

from fedseal.fingerprints.queries.refit import Block, Refit, gradient
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.models.calls import Inputs
from fedseal.models.weights import Weights
from fedseal.randomness import generator
from fedseal.suspects.batches import count_of, rows_of, slices

_SKETCH = 8192
_MEMORY = 1024
"""The first measurements settle the directions that all queries share, and are kept."""
_NOISE = 0.01
_DRIFT = 0.02
"""Each step errs a little, because the network bends. Later labels must be free to undo that."""
_SWEEPS = 8


class KalmanRefit(Refit):
    """Takes blocks of scores, or with `labels` blocks of margins that are known to be positive."""

    def __init__(self, surrogate: Surrogate, probe: Inputs, labels: bool) -> None:
        super().__init__(surrogate, probe)
        self._labels = labels
        self._leaves = {n: surrogate.weights[n].detach().requires_grad_() for n in self.scales}
        longest = max(move.numel() for move in self.move.values()) + len(self.move) * _SKETCH
        signs = torch.randint(2, (longest,), generator=generator(0, "sketch")) * 2.0 - 1
        self._signed_scales = {
            name: scale.flatten() * signs[place * _SKETCH :][: self.move[name].numel()].to(scale)
            for place, (name, scale) in enumerate(self.scales.items())
        }
        self._remembered: list[tuple[Block, int]] = []
        self._sketches = torch.zeros(0, _SKETCH)
        self._factor = torch.zeros(0, 0).double()
        self._whitened = torch.zeros(0, 1).double()

    def add(self, block: Block) -> None:
        sketches, unmarked = self._measured(block)
        covariance = (sketches @ sketches.T).double()
        noise = _NOISE * covariance.diag().mean() + 1e-30
        shared = solve_triangular(self._factor, (self._sketches @ sketches.T).double(), upper=False)
        drift = 1 + _DRIFT * self._labels
        covariance = drift * covariance + noise * torch.eye(len(sketches)) - shared.T @ shared
        if self._labels:
            surprise, variances = _as_measurements(self._predicted(block), covariance)
            covariance += variances.diag()
        else:
            surprise = -unmarked - (shared.T @ self._whitened)[:, 0]
        factor = cholesky(covariance)
        whitened = solve_triangular(factor, surprise[:, None], upper=False)
        gains = solve_triangular(factor.T, whitened, upper=True)
        corrections = -solve_triangular(self._factor.T, shared @ gains, upper=True)
        self._move_along(block, drift * gains)
        sizes = [size for _, size in self._remembered]
        for (earlier, _), correction in zip(self._remembered, corrections.split(sizes)):
            self._move_along(earlier, correction)
        if len(self._sketches) < _MEMORY:
            above = F.pad(self._factor, (0, len(factor)))
            self._factor = torch.cat([above, torch.cat([shared.T, factor], 1)])
            self._sketches = torch.cat([self._sketches, sketches])
            self._whitened = torch.cat([self._whitened, whitened])
            self._remembered.append((block, len(sketches)))

    def _measured(self, block: Block) -> tuple[Tensor, Tensor]:
        """Each measurement's sketched gradient, and its value, at the unmarked weights."""
        sketches, values = [], []
        for row in slices(count_of(block.inputs), 1):
            outputs = self.surrogate.run(rows_of(block.inputs, row), self._leaves)
            for value in block.measure(outputs, row).flatten():
                sketches.append(self._sketch(gradient(value, self._leaves, retain=True)))
                values.append(value.item())
        return torch.stack(sketches), torch.tensor(values).double()

    def _sketch(self, slopes: Weights) -> Tensor:
        """Small tensors lie side by side, since their few large values must not fall together."""
        sketch, start = torch.zeros(2 * _SKETCH, device=self.surrogate.device), 0
        for name, slope in slopes.items():
            signed = slope.flatten() * self._signed_scales[name]
            whole, rest = divmod(len(signed), _SKETCH)
            if whole:
                folded = signed[: whole * _SKETCH].view(whole, _SKETCH).sum(0)
                sketch[:_SKETCH].add_(folded)
            sketch[start : start + rest].add_(signed[whole * _SKETCH :])
            start = (start + rest * (not whole)) % _SKETCH
        return sketch.view(2, _SKETCH).sum(0).cpu()

    @torch.no_grad()
    def _predicted(self, block: Block) -> Tensor:
        weights = self.weights()
        parts = [
            block.measure(self.surrogate.run(rows_of(block.inputs, rows), weights), rows)
            for rows in slices(count_of(block.inputs))
        ]
        return torch.cat(parts).flatten().double()

    def _move_along(self, block: Block, gains: Tensor) -> None:
        gains = gains.float().view(count_of(block.inputs), -1)
        for rows in slices(len(gains)):
            outputs = self.surrogate.run(rows_of(block.inputs, rows), self._leaves)
            total = (block.measure(outputs, rows) * gains[rows]).sum()
            for name, slope in gradient(total, self._leaves).items():
                self.move[name].addcmul_(slope, self.scales[name])


def _as_measurements(predicted: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Noisy measurements of the margins' errors that say what "all margins are positive" says.

    This is expectation propagation, with all sites updated at once and damped by a half.
    """
    prior = covariance.diag()
    precision, shift, mean = torch.zeros(3, len(prior)).double()
    variance = prior
    for _ in range(_SWEEPS):
        others = (1 / variance - precision).maximum(1 / prior)
        centre, spread = (mean / variance - shift) / others, others.rsqrt()
        # A label far from any prediction is a thief's change, and counts as a near one.
        z = ((predicted + centre) / spread).clamp(-3, 6)
        hazard = (-z * z / 2 - torch.special.log_ndtr(z)).exp() / math.sqrt(2 * math.pi)
        truncated = (1 - hazard * (hazard + z)) / others
        precision = ((precision + 1 / truncated - others) / 2).maximum(1e-4 / prior)
        shift = (shift + (centre + spread * hazard) / truncated - centre * others) / 2
        known = solve_triangular(
            cholesky(covariance + (1 / precision).diag()), covariance, upper=False
        )
        variance = prior - known.square().sum(0)
        mean = covariance @ shift - known.T @ (known @ shift)
    return shift / precision, 1 / precision
