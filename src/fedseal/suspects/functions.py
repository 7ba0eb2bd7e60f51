"""A suspect that is a Python function or module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fedseal.errors import CannotCheck, FedsealError, first_line
from fedseal.models.build import import_named
from fedseal.models.calls import Inputs, call, map_tensors
from fedseal.models.weights import device_of
from fedseal.suspects.answers import Queryable
from fedseal.suspects.batches import first_input


class Function(Queryable):
    """Calls the user's function. A module is called in evaluation mode, and left as it was."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @torch.no_grad()
    def infer(self, inputs: Inputs) -> Any:
        if not isinstance(model := self._function, nn.Module):
            return self._call(inputs)
        floats = (tensor.dtype for tensor in model.parameters() if tensor.is_floating_point())
        dtype, device = next(floats, None), device_of(model)
        moved = map_tensors(
            lambda t: t.to(device, dtype if t.is_floating_point() else None), inputs
        )
        modes = {module: module.training for module in model.modules()}
        try:
            model.eval()
            return self._call(moved)
        finally:
            for module, mode in modes.items():
                module.training = mode

    def _call(self, inputs: Inputs) -> Any:
        try:
            return call(self._function, inputs)
        except Exception as error:  # the user's code may raise anything
            raise CannotCheck(
                f"The suspect failed on inputs of shape {tuple(first_input(inputs).shape[1:])} "
                f"({first_line(error)})."
            ) from error


def imported(name: str) -> Any:
    try:
        return import_named(name)
    except FedsealError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise CannotCheck(f"Importing {name} failed ({first_line(error)}).") from error
