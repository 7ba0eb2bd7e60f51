"""An unmarked model in a form that can be run and differentiated."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedseal.errors import CannotCheck, first_line
from fedseal.fingerprints.marking import Marking
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.formats.matching import find_copies
from fedseal.models.calls import Inputs, call, describe, map_tensors
from fedseal.models.weights import Weights, device_of, logits, tensors_of


def names_in(module: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """For each of the module's tensors that the weights hold, its name in the weights."""
    lazy = LazyWeights.of(weights)
    stored_as = {id(entry): name for name, entry in lazy.entries.items()}
    found = find_copies(lazy, tensors_of(module), partial=True, subject="fingerprinted model")[0]
    return {name: stored_as[id(entry)] for name, entry in found.entries.items()}


class Surrogate:
    """The user's architecture with one unmarked model's weights. The module is never changed."""

    def __init__(self, module: nn.Module, weights: Mapping[str, Tensor], marking: Marking) -> None:
        self.module, self.marking, self.device = module, marking, device_of(module)
        own, names = tensors_of(module), names_in(module, weights)
        self.weights = {n: weights[stored].to(own[n], copy=True) for n, stored in names.items()}
        offsets = {name: marking.ties.get(stored, stored) for name, stored in names.items()}
        self.marked = {name: offset for name, offset in offsets.items() if offset in marking.scales}
        """For each of the module's tensors that has an offset, the name of that offset."""
        if absent := marking.scales.keys() - self.marked.values():
            raise CannotCheck(
                f"The model given has no tensor of the name and shape of {min(absent)}. Give the "
                "architecture that was fingerprinted as --model."
            )
        self._unmarked = self.weights
        self._amplitudes: Weights = {}
        self.free = [n for n in names if n not in self.marked and isinstance(own[n], nn.Parameter)]
        """Biases and the like. They have no offset, but a thief's training moves them."""
        self.head: tuple[str, ...] = ()
        """The tensors of a last layer that was fitted to the suspect."""

    @property
    def scales(self) -> Weights:
        """What multiplies the noise in each tensor that has an offset."""
        for name in self.marked.keys() - self._amplitudes.keys():
            self._amplitudes[name] = self.amplitudes(name)
        return {name: self._amplitudes[name] for name in self.marked}

    def amplitudes(self, name: str) -> Tensor:
        """One of `scales`, which is not kept."""
        return self.marking.amplitudes(self.marked[name], self._unmarked[name])

    @property
    def size(self) -> int:
        return sum(self.weights[name].numel() for name in self.marked)

    def changed(self, weights: Weights, are_new_head: bool = False) -> "Surrogate":
        """A copy with other values for some tensors."""
        other = copy.copy(self)
        other.weights = self.weights | weights
        if are_new_head:
            other.head = tuple(weights)
            other.marked = {n: offset for n, offset in self.marked.items() if n not in weights}
            other.free = list(dict.fromkeys([*self.free, *weights]))
        return other

    def run(self, inputs: Inputs, weights: Weights | None = None) -> Tensor:
        """The main output, with `weights` in place of the unmarked ones that they name."""
        tensors = self.weights | (weights or {})

        def model(*arguments: Any, **keywords: Any) -> Any:
            return functional_call(self.module, tensors, arguments, keywords)

        try:
            return logits(call(model, map_tensors(lambda t: t.to(self.device), inputs))).cpu()
        except Exception as error:  # the user's model may raise anything
            raise CannotCheck(
                f"The model given failed on {describe(inputs)} ({first_line(error)}). Check "
                "--model and --examples."
            ) from error

    def by_offset(self, move: Weights) -> Weights:
        """A move of the module's tensors, flat and under the names of their offsets."""
        direction: Weights = {}
        for name in self.marked.keys() & move.keys():
            flat, offset = move[name].detach().cpu().reshape(-1), self.marked[name]
            direction[offset] = direction[offset] + flat if offset in direction else flat
        return direction

    @torch.no_grad()
    def head_inputs(self, inputs: Inputs) -> tuple[str, Tensor] | None:
        """The name of the last linear layer, and what enters it, if that is one row an input."""
        seen: list[tuple[str, Tensor]] = []

        def keep(name: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            seen[:] = [(name, arguments[0].cpu())]

        layers = [(n, m) for n, m in self.module.named_modules() if isinstance(m, nn.Linear)]
        hooks = [layer.register_forward_pre_hook(partial(keep, name)) for name, layer in layers]
        try:
            self.run(inputs)
        finally:
            for hook in hooks:
                hook.remove()
        return seen[0] if seen and seen[0][0] and seen[0][1].ndim == 2 else None
