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

from fedseal.models.weights import logits

_INPUT_DAMPING, _OUTPUT_DAMPING = 0.03, 0.1
# As a multiple of the mean over all directions.
_MOST_USED = 1.0 + _INPUT_DAMPING
_WIDEST_BLOCK, _MOST_ROWS = 1024, 4096
_MOMENTUM = 0.9


class _Factor:
    """The second moments of a layer's inputs or output gradients, in blocks on the diagonal."""

    def __init__(self) -> None:
        self.sums: list[Tensor] = []
        self._rows_an_image = 1.0

    def observe(self, values: Tensor, images: int) -> None:
        rows = values.flatten(0, -2)
        self._rows_an_image = max(1.0, len(rows) / images)
        if len(rows) > _MOST_ROWS:
            rows = rows[torch.randperm(len(rows))[:_MOST_ROWS]]
        blocks = rows.float().tensor_split(-(-rows.shape[1] // _WIDEST_BLOCK), 1)
        with torch.autocast(rows.device.type, enabled=False):
            moments = [block.T @ block for block in blocks]
        self.sums = [a + b for a, b in zip(self.sums, moments)] if self.sums else moments

    def inverses(self, damping: float) -> list[Tensor]:
        """Each is near the identity in unused directions, and near zero in much used ones."""
        mean = torch.cat([block.diagonal() for block in self.sums]).mean().clamp(min=1e-30)
        inverses = []
        for block in self.sums:
            damped = (block / (damping * mean)).cpu().double() + torch.eye(len(block), device="cpu")
            inverses.append(torch.linalg.inv(damped).float().to(block.device))
        return inverses

    def cautious_inverses(self, damping: float) -> list[Tensor]:
        """Where an image gives few rows, the measured ones leave out directions that others use."""
        return self.inverses(damping + 1 / self._rows_an_image)


def _times(matrix: Tensor, blocks: list[Tensor]) -> Tensor:
    parts = matrix.split([len(block) for block in blocks], 1)
    return torch.cat([part @ block for part, block in zip(parts, blocks)], 1)


def _has_factors(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)


def _input_rows(layer: nn.Linear | nn.Conv2d, values: Tensor) -> Tensor:
    """What each output is computed from. In a large image, only some of the places."""
    if isinstance(layer, nn.Linear):
        return values
    strides = [max(s, side // 16 | 1) for s, side in zip(layer.stride, values.shape[2:])]
    padding = [0 if layer.padding == (0, 0) else side // 2 for side in layer.kernel_size]
    return F.unfold(values, layer.kernel_size, layer.dilation, tuple(padding), tuple(strides)).mT


class PreconditionedSteps:
    """An optimiser for a model's matrices and kernels. Each moves the answers about as much."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[nn.Parameter],
        batches: Iterable[Tensor],
        restores: bool,
    ) -> None:
        """Only one that `restores` can `restore_used`, and it shrinks fewer weights."""
        self.parameters = [p for p in parameters if p.ndim > 1] or list(parameters)
        self._velocities = {p: torch.zeros(p.shape, device=p.device) for p in self.parameters}
        self._squares = {p: torch.zeros(p.shape, device=p.device) for p in self.parameters}
        factors = self._measure(model, batches)
        self._inverses = {
            weight: (ins.cautious_inverses(_INPUT_DAMPING), outs.cautious_inverses(_OUTPUT_DAMPING))
            for weight, (ins, outs) in factors.items()
        }
        self._unused = {weight: inputs for weight, (inputs, _) in self._inverses.items()}
        self._restored: dict[Tensor, tuple[Tensor, list[Tensor]]] = {}
        for weight, (ins, _) in factors.items() if restores else ():
            self._unused[weight] = ins.inverses(_INPUT_DAMPING)
            self._restored[weight] = weight.detach().clone(), ins.inverses(_MOST_USED)
        self._scales = {p: s.mean().clamp(min=1e-30).sqrt() for p, s in self._squares.items()}

    @torch.enable_grad()
    def _measure(
        self, model: nn.Module, batches: Iterable[Tensor]
    ) -> dict[Tensor, tuple[_Factor, _Factor]]:
        """The factors of each layer's weight, from answers drawn as the model itself gives them."""
        factors: dict[Tensor, tuple[_Factor, _Factor]] = {}

        def observe(layer: nn.Linear | nn.Conv2d, inputs: tuple[Tensor], output: Tensor) -> None:
            if not (inputs and output.requires_grad):
                return
            of_inputs, of_outputs = factors.setdefault(layer.weight, (_Factor(), _Factor()))
            of_inputs.observe(_input_rows(layer, inputs[0].detach()), len(images))
            channel = 1 if isinstance(layer, nn.Conv2d) else -1
            output.register_hook(lambda g: of_outputs.observe(g.movedim(channel, -1), len(images)))

        layers = (m for m in model.modules() if _has_factors(m) and m.weight in self._squares)
        hooks = [layer.register_forward_hook(observe) for layer in layers]
        for images in batches:
            scores = logits(model(images)).float() / 2
            drawn = scores.detach().softmax(1).cpu().multinomial(1)[:, 0].to(scores.device)
            loss = F.cross_entropy(scores, drawn)
            gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            for squares, gradient in zip(self._squares.values(), gradients):
                squares += gradient.square()
        for hook in hooks:
            hook.remove()
        return {weight: pair for weight, pair in factors.items() if pair[1].sums}

    def _preconditioned(self, weight: nn.Parameter, slope: Tensor) -> Tensor:
        if weight not in self._inverses:  # such as a depthwise kernel, or an embedding
            squares = self._squares[weight]
            damping = (_OUTPUT_DAMPING * squares.mean()).clamp(min=1e-30)
            return _INPUT_DAMPING * slope / (1 + squares / damping)
        inputs, outputs = self._inverses[weight]
        return _times(_times(slope.flatten(1), inputs).T, outputs).T.reshape(slope.shape)

    @torch.no_grad()
    def directions(self, loss: Tensor) -> list[Tensor]:
        """Downhill with momentum, each of unit length as the damped curvature measures it."""
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        directions = []
        for (weight, velocity), gradient in zip(self._velocities.items(), gradients):
            velocity.mul_(_MOMENTUM).add_(gradient)
            direction = self._preconditioned(weight, velocity)
            length = (direction * velocity).sum().clamp(min=1e-30).sqrt()
            directions.append(direction / (-length * self._scales[weight]))
        return directions

    @torch.no_grad()
    def relative_size(self, directions: Sequence[Tensor]) -> float:
        """The norm of a move, as a share of the weights' norm."""
        move, weights = (
            math.hypot(*(float(t.norm()) for t in own)) for own in (directions, self.parameters)
        )
        return max(move, 1e-30) / max(weights, 1e-30)

    @torch.no_grad()
    def move(self, directions: Sequence[Tensor], size: float) -> None:
        for weight, direction in zip(self.parameters, directions):
            weight.add_(direction, alpha=size)

    @contextmanager
    def trying(self, directions: Sequence[Tensor], size: float) -> Iterator[None]:
        """A move that is undone afterwards."""
        saved = [weight.detach().clone() for weight in self.parameters]
        self.move(directions, size)
        yield
        for weight, values in zip(self.parameters, saved):
            weight.detach().copy_(values)

    @torch.no_grad()
    def shrink_unused(self, share: float) -> None:
        """Wear away the weights on inputs that clean images never give."""
        for weight, inputs in self._unused.items():
            weight.sub_(_times(weight.flatten(1), inputs).view(weight.shape), alpha=share)

    @torch.no_grad()
    def restore_used(self, share: float) -> None:
        """Undo a share of the change on the inputs that clean images give most.

        Gradients from a few images are too noisy to undo what earlier steps did by chance. A change
        that removes a backdoor is made again.
        """
        for weight, (original, inputs) in self._restored.items():
            change = (weight - original).flatten(1)
            weight.sub_((change - _times(change, inputs)).view(weight.shape), alpha=share)
