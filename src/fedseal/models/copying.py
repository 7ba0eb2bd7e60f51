"""Copying a model, including the kinds on which `copy.deepcopy` fails."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from fedseal.models.weights import tensors_of

Model = TypeVar("Model", bound=nn.Module)


def copy_model(model: Model, share: Iterable[str] = ()) -> Model:
    """The copy uses the model's own tensors for the names in `share`, so never write to those."""
    tensors = tensors_of(model) if share else {}
    copies: dict[int, Any] = {id(tensors[name]): tensors[name] for name in share}
    # The old weight_norm and spectral_norm, and pruning, keep a computed weight as an attribute.
    for module in model.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, Tensor) and not value.is_leaf:
                copies[id(value)] = value.detach().clone()
    return copy.deepcopy(model, copies)
