"""FLARE's parameters, which are NumPy arrays or tensors, as weights and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from nvflare.apis.dxo import DXO
from torch import Tensor

from fedseal.fingerprints.copies import precise
from fedseal.models.weights import Weights

Parameters = Mapping[str, Any]


def materialised(parameters: Parameters) -> dict[str, Any]:
    """With disk offload, each value of a result is only a reference to a file."""
    return {
        name: value.materialize() if hasattr(value, "materialize") else value
        for name, value in parameters.items()
    }


def weights_in(parameters: Parameters) -> Weights:
    """The arrays of numbers, which share their memory with the tensors returned."""
    weights = {}
    for name, value in parameters.items():
        if isinstance(value, Tensor):
            weights[name] = value.detach().cpu()
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiub":
            weights[name] = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    return weights


def in_form_of(weights: Weights, form: Parameters) -> dict[str, Any]:
    """`form` with the values of `weights`, each as the kind of array and type that it replaces."""
    changed = dict(form)
    for name, like in weights_in(form).items():
        if name in weights:
            tensor = weights[name].detach().to(like)
            changed[name] = tensor if isinstance(form[name], Tensor) else tensor.numpy()
    return changed


def plus(difference: Weights, model: Weights, sign: int = 1) -> Weights:
    """`difference + sign * model`, in at least single precision. A malformed tensor is left."""
    return {
        name: precise(tensor) + sign * precise(model[name])
        if name in model and tensor.shape == model[name].shape
        else tensor
        for name, tensor in difference.items()
    }


def count_values(content: Any) -> int:
    """How many numbers anything in a task could hold, whether as arrays, lists or bytes."""
    match content:
        case DXO():
            return count_values(content.data)
        case Mapping():
            return sum(map(count_values, content.values()))
        case list() | tuple():
            return sum(map(count_values, content))
        case Tensor():
            return content.numel()
        case np.ndarray():
            return content.size
        case bytes() | bytearray():
            return len(content) // 4
    return int(isinstance(content, float))
