"""Moving weights in and out of a user's model, and reading its answers."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.errors import FedsealError
from fedseal.models.calls import Inputs, call, field_of, placer, tensors_in

Weights = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


def tensors_of(model: nn.Module) -> Weights:
    """The model's own stored tensors, a shared one under its first name only."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def aliases_of(model: nn.Module) -> dict[str, str]:
    """For each further name of a shared tensor, its first."""
    first = {id(tensor): name for name, tensor in tensors_of(model).items()}
    stored = model.state_dict(keep_vars=True)
    return {name: first[id(t)] for name, t in stored.items() if first[id(t)] != name}


def weights_of(model: nn.Module, names: Iterable[str] | None = None) -> Weights:
    tensors = tensors_of(model)
    return {
        name: tensors[name].detach().clone(memory_format=torch.contiguous_format)
        for name in (tensors if names is None else names)
    }


@torch.no_grad()
def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    tensors = tensors_of(model)
    for name, values in weights.items():
        tensors[name].copy_(values)


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def logits(output: Any) -> Tensor:
    """A model's main output: what it calls `logits`, or else its first tensor."""
    named = None if isinstance(output, Tensor) else field_of(output, "logits")
    for tensor in tensors_in(output if named is None else named):
        return tensor
    raise TypeError(f"the model's output, a {type(output).__name__}, holds no tensor")


@torch.no_grad()
def predict(model: nn.Module, batches: Iterable[Inputs]) -> Tensor:
    """Class scores in evaluation mode, on the model's device."""
    place = placer(model.eval())
    return torch.cat([logits(call(model, place(batch))).float() for batch in batches])


def is_finite(weights: Mapping[str, Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in weights.values())


def require_form(weights: Mapping[str, Tensor], expected: Weights, subject: str) -> None:
    for name, tensor in expected.items():
        if name not in weights or weights[name].shape != tensor.shape:
            raise FedsealError(
                f"{subject} has no {name} of shape {tuple(tensor.shape)}. "
                "Every party must use the same model and the same head."
            )
