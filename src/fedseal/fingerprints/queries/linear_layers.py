"""Linear layers that keep their weights as they are stored, and convert one layer at a time.

A language model is nearly all linear layers. In single precision, with a gradient beside each
weight, a billion weights would not fit into a laptop.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.models.weights import device_of

_LARGE_MODEL = 50_000_000
_VALUES_AT_ONCE = 1 << 22


class _Product(torch.autograd.Function):
    """`inputs @ matrix.T` in single precision, which keeps no converted copy of the matrix."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, matrix: Tensor, layer: "LinearLayer") -> Tensor:
        context.matrix, context.precision = matrix, layer.precision
        precision = torch.float32 if layer.is_head else layer.precision
        inputs = inputs.to(precision)
        parts = [(inputs @ rows.to(precision).T).float() for rows in _pieces(matrix)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor, None, None]:
        pieces, precision = _pieces(context.matrix), context.precision
        slopes = given[0].to(precision).split([len(rows) for rows in pieces], -1)
        parts = [(own @ rows.to(precision)).float() for own, rows in zip(slopes, pieces)]
        return sum(parts[1:], parts[0]), None, None


def _pieces(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(max(_VALUES_AT_ONCE // matrix.shape[1], 1))


class LinearLayer:
    """Takes the place of the `forward` of an `nn.Linear`, or of GPT-2's `Conv1D`."""

    def __init__(self, layer: Any, precision: torch.dtype, is_head: bool) -> None:
        self._layer, self.precision, self.is_head = layer, precision, is_head
        """A head's logits are large, and would lose their small differences in 16 bits."""
        self.is_transposed = not isinstance(layer, nn.Linear)
        self.amend: Callable[[Tensor, Tensor], Tensor] | None = None
        """If it is set, it is given the inputs and the outputs, and returns the outputs to use."""

    def as_matrix(self, weight: Tensor) -> Tensor:
        """With a row for each output."""
        return weight.T if self.is_transposed else weight

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = _Product.apply(inputs.float(), self.as_matrix(self._layer.weight), self)
        if self._layer.bias is not None:
            outputs = outputs + self._layer.bias
        return self.amend(inputs, outputs) if self.amend else outputs


def run_layer_by_layer(module: nn.Module) -> None:
    """Changes a language model. All but its linear layers and embeddings go to single precision."""
    device, head, kept = device_of(module), head_of(module), set()
    layer: Any
    for layer in module.modules():
        if type(layer) is nn.Linear or type(layer).__name__ == "Conv1D":
            is_half = layer.weight.dtype == torch.bfloat16 and _has_bfloat16(device)
            precision = torch.bfloat16 if is_half else torch.float32
            layer.forward = LinearLayer(layer, precision, layer is head)
            kept.add(id(layer.weight))
        elif isinstance(layer, nn.Embedding):
            layer.register_forward_hook(lambda _layer, _inputs, outputs: outputs.float())
            kept.add(id(layer.weight))
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point() and id(tensor) not in kept:
            tensor.data = tensor.data.float()
    try:
        module(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device))
    except RuntimeError:  # some models, such as Mamba, multiply by a layer's weight themselves
        module.float()


def linear_layers(module: nn.Module) -> dict[str, LinearLayer]:
    """By the names of their weights. A module that does not run layer by layer has none."""
    forwards = {f"{name}.weight": layer.forward for name, layer in module.named_modules()}
    return {name: own for name, own in forwards.items() if isinstance(own, LinearLayer)}


def head_of(module: nn.Module) -> nn.Module | None:
    return getattr(module, "get_output_embeddings", lambda: None)()


def is_large(module: nn.Module) -> bool:
    return sum(parameter.numel() for parameter in module.parameters()) > _LARGE_MODEL


def _has_bfloat16(device: torch.device) -> bool:
    """Where the processor multiplies it itself, it is four times as fast. Elsewhere it is slow."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())
