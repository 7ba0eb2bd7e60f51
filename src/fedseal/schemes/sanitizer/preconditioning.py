"""Steps that change a model's answers to clean images as little as they can.

This is K-FAC with curvature from images without triggers. A step is long where those do not use
a layer, which is where backdoors live, and short where they do.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.models.watching import watching
from fedseal.models.weights import logits
from fedseal.schemes.sanitizer.moments import (
    INPUT_DAMPING,
    Layer,
    LayerInputs,
    Moments,
    layers_of,
    times,
)

_OUTPUT_DAMPING = 0.1
_MOMENTUM = 0.9


class PreconditionedSteps:
    """An optimiser for a model's matrices and kernels. Each moves the answers about as much."""

    def __init__(
        self, model: nn.Module, parameters: Sequence[nn.Parameter], batches: Iterable[Tensor]
    ) -> None:
        self._parameters = [p for p in parameters if p.ndim > 1] or list(parameters)
        self._squares = {p: torch.zeros(p.shape, device=p.device) for p in self._parameters}
        self._factors = self._measure(model, batches)
        self._inverses = {
            p: (ins.inverses, outs.damped_inverses(_OUTPUT_DAMPING))
            for p, (ins, outs) in self._factors.items()
        }
        self._velocities = [torch.zeros(w.shape, device=w.device) for w in self._weights]
        self._scales = [
            s.mean().clamp(min=1e-30).sqrt() for s in self._parts(self._squares.values())
        ]

    @property
    def layers(self) -> list[LayerInputs]:
        """Those whose inputs were measured."""
        return [inputs for inputs, _ in self._factors.values()]

    @property
    def _weights(self) -> list[Tensor]:
        """Fresh views, because a layer may replace its weight's data whenever it is called."""
        return self._parts(parameter.detach() for parameter in self._parameters)

    def _parts(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Of a tensor for each parameter, the part that is trained."""
        return [
            self._factors[p][0].part(tensor) if p in self._factors else tensor
            for p, tensor in zip(self._parameters, tensors)
        ]

    @torch.enable_grad()
    def _measure(
        self, model: nn.Module, batches: Iterable[Tensor]
    ) -> dict[Tensor, tuple[LayerInputs, Moments]]:
        """Each layer's inputs and output gradients, for answers drawn as the model gives them."""
        factors: dict[Tensor, tuple[LayerInputs, Moments]] = {}

        def observe(layer: Layer, values: Tensor, output: Tensor) -> None:
            if not output.requires_grad:
                return
            if layer.weight not in factors:
                factors[layer.weight] = LayerInputs(layer, values), Moments()
            inputs, of_outputs = factors[layer.weight]
            inputs.clean.observe(inputs.rows(values.detach()), len(images))
            channel = 1 if isinstance(layer, nn.Conv2d) else -1
            output.register_hook(lambda g: of_outputs.observe(g.movedim(channel, -1), len(images)))

        layers = [layer for layer in layers_of(model) if layer.weight in self._squares]
        with watching((m for m in layers if getattr(m, "groups", 1) == 1), observe):
            for images in batches:
                scores = logits(model(images)).float() / 2
                drawn = scores.detach().softmax(1).cpu().multinomial(1)[:, 0].to(scores.device)
                loss = F.cross_entropy(scores, drawn)
                gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
                for squares, gradient in zip(self._squares.values(), gradients):
                    squares += gradient.square()
        return {weight: pair for weight, pair in factors.items() if pair[1].rows}

    def _preconditioned(self, parameter: nn.Parameter, slope: Tensor) -> Tensor:
        if parameter not in self._inverses:  # such as a depthwise kernel, or an embedding
            squares = self._squares[parameter]
            damping = (_OUTPUT_DAMPING * squares.mean()).clamp(min=1e-30)
            return INPUT_DAMPING * slope / (1 + squares / damping)
        inputs, outputs = self._inverses[parameter]
        return times(times(slope.flatten(1), inputs).T, outputs).T.reshape(slope.shape)

    @torch.no_grad()
    def directions(self, loss: Tensor) -> list[Tensor]:
        """Downhill with momentum, each of unit length as the damped curvature measures it."""
        gradients = self._parts(torch.autograd.grad(loss, self._parameters, materialize_grads=True))
        directions = []
        for parameter, gradient, velocity, scale in zip(
            self._parameters, gradients, self._velocities, self._scales
        ):
            velocity.mul_(_MOMENTUM).add_(gradient)
            direction = self._preconditioned(parameter, velocity)
            length = (direction * velocity).sum().clamp(min=1e-30).sqrt()
            directions.append(direction / (-length * scale))
        return directions

    def relative_size(self, directions: Sequence[Tensor]) -> float:
        """The norm of a move, as a share of the weights' norm."""
        move, weights = (
            math.hypot(*(float(t.norm()) for t in own)) for own in (directions, self._weights)
        )
        return max(move, 1e-30) / max(weights, 1e-30)

    def move(self, directions: Sequence[Tensor], size: float) -> None:
        for weight, direction in zip(self._weights, directions):
            weight.add_(direction, alpha=size)

    @contextmanager
    def trying(self, directions: Sequence[Tensor], size: float) -> Iterator[None]:
        """A move that is undone afterwards."""
        saved = [weight.clone() for weight in self._weights]
        self.move(directions, size)
        yield
        for weight, values in zip(self._weights, saved):
            weight.copy_(values)
