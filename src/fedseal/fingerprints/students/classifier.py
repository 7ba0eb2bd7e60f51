"""An unmarked classifier on natural examples: its logits, and what enters its head."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedseal.errors import CannotCheck
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.models.calls import Inputs
from fedseal.models.weights import Weights
from fedseal.randomness import generator
from fedseal.suspects.answer_forms.rows import are_probabilities
from fedseal.suspects.answer_forms.scores import class_scores
from fedseal.suspects.batches import count_of, rows_of, slices

_ROWS_CHECKED = 8
_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Pass:
    """What a classifier made of some examples."""

    logits: Tensor
    features: Tensor
    """The inputs of its head. There are no columns if it has no head that can be marked."""


class Classifier:
    """A model that gives a row of class scores for each input."""

    def __init__(self, surrogate: Surrogate, examples: Inputs) -> None:
        self._surrogate = surrogate
        first = rows_of(examples, slice(_ROWS_CHECKED))
        with torch.no_grad():
            outputs = surrogate.run(first)
        if outputs.ndim > 2 or len(outputs) != count_of(first):
            raise CannotCheck(
                f"The model gives {list(outputs.shape[1:])} numbers for an input. Measuring copies "
                "needs a classifier, which gives one score for each class."
            )
        self._is_squashed = are_probabilities(outputs)
        self._layer = self._head_layer(first, outputs)
        self.head = surrogate.marked[f"{self._layer}.weight"] if self._layer else None
        """The name of the head's matrix among the weights, if it can carry an inherited offset."""

    def _head_layer(self, inputs: Inputs, outputs: Tensor) -> str | None:
        """The last linear layer, if it gives the logits and its offset is on it alone."""
        surrogate = self._surrogate
        if (found := surrogate.head_inputs(inputs)) is None:
            return None
        name, features = found
        offset = surrogate.marked.get(f"{name}.weight")
        if offset is None or offset in surrogate.marking.ties.values():
            return None
        own = features @ surrogate.weights[f"{name}.weight"].cpu().T
        if own.shape != outputs.shape or own.shape[1] < 2:
            return None
        layer = surrogate.module.get_submodule(name)
        bias = surrogate.weights.get(f"{name}.bias", layer.bias)
        own = own + bias.cpu() if isinstance(bias, Tensor) else own
        given = self._logits(outputs)
        return name if torch.allclose(own.softmax(1), given.softmax(1), 0, _TOLERANCE) else None

    def _logits(self, outputs: Tensor) -> Tensor:
        if self._is_squashed:
            is_single = outputs[0].numel() == 1
            outputs = outputs.logit(1e-7) if is_single else outputs.clamp_min(1e-30).log()
        return class_scores(outputs).float()

    @torch.no_grad()
    def run(self, examples: Inputs, copy: Weights | None = None) -> Pass:
        """`copy` has the tensors in which a copy differs, under their names among the weights."""
        surrogate = self._surrogate
        changed = {
            name: copy[offset].to(surrogate.weights[name])
            for name, offset in surrogate.marked.items()
            if copy and offset in copy
        }
        seen: list[Tensor] = []

        def keep(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            seen[:] = [arguments[0].cpu()]

        layer = surrogate.module.get_submodule(self._layer) if self._layer else None
        hook = layer.register_forward_pre_hook(keep) if layer else None
        logits, features = [], []
        try:
            for rows in slices(count_of(examples)):
                logits.append(self._logits(surrogate.run(rows_of(examples, rows), changed)))
                features.append(seen[0] if seen else logits[-1][:, :0])
        finally:
            if hook:
                hook.remove()
        found = Pass(torch.cat(logits), torch.cat(features).float())
        if not (found.logits.isfinite().all() and found.features.isfinite().all()):
            raise CannotCheck("The model gives NaN or infinite scores for some of the examples.")
        return found


def shuffled(examples: Inputs, most: int) -> Inputs:
    """A file of examples may be sorted by class. The order is the same on every run."""
    order = torch.randperm(count_of(examples), generator=generator(0, "examples"))
    return rows_of(examples, order[:most])
