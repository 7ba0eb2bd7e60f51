"""Undoing permuted and rescaled units, by matching a suspect's layers to the owner's own copy.

No model class is needed. A layer's rows can match only once its inputs are put back in order, so
the right order for its inputs is whichever known one makes them match best.
"""

from dataclasses import dataclass, replace

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from fedseal.models.layout import Shapes
from fedseal.models.weights import Weights

_LEAST_COSINE = 0.5
_LEAST_CLEAR_SHARE = 0.5
_LEAST_NORM_LIKENESS = 0.7
_TINY = 1e-20


@dataclass(frozen=True, eq=False)
class _Order:
    """Where each of the suspect's units belongs among `size`, and how much it was enlarged."""

    layer: str
    place: Tensor
    scale: Tensor
    size: int
    norm: str | None = None

    def restore(self, rows: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        scaled = (rows.movedim(0, -1) * scale).movedim(-1, 0)
        return rows.new_zeros(self.size, *rows.shape[1:]).index_copy_(0, self.place, scaled)

    def shrink(self) -> Tensor:
        return torch.where(self.scale > 0, 1 / self.scale, 0)


@dataclass(frozen=True)
class _Match:
    likeness: float
    inputs: _Order | None
    rows: _Order


def aligned(suspect: Weights, reference: Weights, wanted: Shapes) -> list[Weights]:
    """The wanted tensors with the disguise undone; none unless the matching is unambiguous."""
    return _Alignment(suspect, reference).readings(wanted)


class _Alignment:
    def __init__(self, suspect: Weights, reference: Weights) -> None:
        shared = [n for n, t in reference.items() if n in suspect and suspect[n].ndim == t.ndim]
        self._suspect = {name: suspect[name].float() for name in shared}
        self._reference = {name: reference[name].float() for name in shared}
        self._layers = [n for n in shared if n.endswith("weight") and reference[n].ndim > 1]
        self._norms = [n.removesuffix("running_var") for n in shared if n.endswith("running_var")]
        self._matches: dict[str, _Match] = {}
        self._outputs: dict[str, list[_Order]] = {}
        self._tried: set[tuple[str, _Order | None]] = set()
        for _ in self._layers:
            if not [layer for layer in self._layers if self._improve(layer)]:
                break

    def _orders(self) -> list[_Order]:
        return [order for orders in self._outputs.values() for order in orders]

    def _with_inputs(self, layer: str, inputs: _Order | None) -> Tensor | None:
        """The layer's rows with their inputs restored, if it can follow that order at all."""
        found, own = self._suspect[layer].flatten(1), self._reference[layer].flatten(1)
        if inputs is None:
            return found if found.shape[1] == own.shape[1] else None
        each, rest = divmod(own.shape[1], inputs.size)
        is_kernel = self._reference[layer].ndim > 2
        if rest or found.shape[1] != each * len(inputs.place) or inputs.layer == layer:
            return None
        if is_kernel and self._reference[layer].shape[1] != inputs.size:
            return None
        columns = found.unflatten(1, (-1, each)).transpose(0, 1)
        return inputs.restore(columns, inputs.scale).transpose(0, 1).flatten(1)

    def _improve(self, layer: str) -> bool:
        own, improved = self._reference[layer].flatten(1), False
        for inputs in (None, *self._orders()):
            rows = None if (layer, inputs) in self._tried else self._with_inputs(layer, inputs)
            self._tried.add((layer, inputs))
            if rows is None or len(rows) > len(own) or not rows.any():
                continue
            cosines = (F.normalize(rows, eps=_TINY) @ F.normalize(own, eps=_TINY).T).nan_to_num(0)
            likeness = float(cosines[rows.any(1)].amax(1).mean())
            best = self._matches[layer].likeness + 1e-4 if layer in self._matches else _LEAST_COSINE
            if likeness > best and (place := _unambiguous(cosines, rows.any(1))) is not None:
                # Measured where the suspect is not zero, so that pruning is not taken for scaling.
                scale = rows.norm(dim=1) / (own[place] * (rows != 0)).norm(dim=1).clamp(min=_TINY)
                order = _Order(layer, place, scale, len(own))
                self._matches[layer] = _Match(likeness, inputs, order)
                self._outputs[layer] = [order, *self._normalised(order)]
                improved = True
        return improved

    def _normalised(self, rows: _Order) -> list[_Order]:
        """The same order as it leaves each BatchNorm whose statistics follow it."""
        found = []
        for norm in self._norms:
            sizes = [len(model[f"{norm}running_var"]) for model in (self._suspect, self._reference)]
            if sizes == [len(rows.place), rows.size] and f"{norm}weight" in self._suspect:
                mark, size = _signature(self._suspect, norm)
                own_mark, own_size = (
                    part[rows.place] for part in _signature(self._reference, norm)
                )
                if torch.corrcoef(torch.stack([mark, own_mark]))[0, 1] > _LEAST_NORM_LIKENESS:
                    scale = size / own_size.clamp(min=_TINY)
                    found.append(_Order(rows.layer, rows.place, scale, rows.size, norm))
        return found

    def readings(self, wanted: Shapes) -> list[Weights]:
        unmatched = [layer for layer in self._layers if layer not in self._matches]
        # Few short rows can match by luck, so one layer alone may differ: a new head.
        if not self._matches or len(unmatched) > (len(self._matches) >= 2):
            return []
        followed = {match.inputs.layer for match in self._matches.values() if match.inputs}
        ends = [order for order in self._orders() if order.layer not in followed]
        # The last layer's rows are classes. Fitting them to the reference would copy its mark.
        last = ends[0].layer if len(ends) == 1 and not unmatched else None
        restored = {name: self._restored(name, last) for name in wanted}
        options = [restored]
        if unmatched and (head := unmatched[0]) in wanted:
            options = [restored | {head: self._with_inputs(head, order)} for order in ends]
        found = [
            {n: t.reshape(wanted[n]) for n, t in o.items() if t is not None and self._fits(n, t)}
            for o in options
        ]
        return [reading for reading in found if len(reading) == len(wanted)]

    def _fits(self, name: str, tensor: Tensor) -> bool:
        return tensor.numel() == self._reference[name].numel()

    def _restored(self, name: str, last: str | None) -> Tensor | None:
        module = name.removesuffix("weight").removesuffix("bias")
        if match := self._matches.get(f"{module}weight"):
            layer = match.rows.layer
            rows = self._with_inputs(layer, match.inputs) if name == layer else self._suspect[name]
            assert rows is not None
            return rows if layer == last else match.rows.restore(rows, match.rows.shrink())
        if order := next((order for order in self._orders() if order.norm == module), None):
            return order.restore(self._suspect[name]) * self._shrink_seen_downstream(order)
        return self._suspect.get(name)

    def _shrink_seen_downstream(self, order: _Order) -> Tensor | float:
        """A BatchNorm's own ratio to the reference would copy its mark; its reader's cannot."""
        readers = [m for m in self._matches.values() if m.inputs and m.inputs.layer == order.layer]
        if not readers:
            return 1.0
        rows, unscaled = readers[0].rows, replace(order, scale=torch.ones_like(order.scale))
        found = self._with_inputs(rows.layer, unscaled)
        assert found is not None
        found = rows.restore(found).unflatten(1, (order.size, -1))
        own = self._reference[rows.layer].reshape(found.shape) * (found != 0)
        columns = torch.ones(order.size, 1)
        for _ in range(10):  # the reader's rows may be rescaled too
            sizes = (found / columns).norm(dim=(1, 2)) / own.norm(dim=(1, 2)).clamp(min=_TINY)
            level = found / sizes.clamp(min=_TINY)[:, None, None]
            columns = (level.norm(dim=(0, 2)) / own.norm(dim=(0, 2))).nan_to_num(1)[:, None]
        return columns[:, 0]


def _signature(model: Weights, norm: str) -> tuple[Tensor, Tensor]:
    """Of each channel, something that no rescaling changes, and the size of its output."""
    mean, variance, weight, bias = (
        model[norm + part] for part in ("running_mean", "running_var", "weight", "bias")
    )
    return (mean / variance.clamp(min=_TINY).sqrt()).tanh(), torch.hypot(weight, bias)


def _unambiguous(cosines: Tensor, alive: Tensor) -> Tensor | None:
    """Each row's partner, if most rows are twice as close to theirs as to any other."""
    place = torch.from_numpy(linear_sum_assignment(cosines.numpy(), maximize=True)[1])
    chosen = cosines.gather(1, place[:, None])[:, 0]
    runner_up = cosines.scatter(1, place[:, None], -1).amax(1)
    is_clear = (chosen > _LEAST_COSINE) & (1 - chosen <= (1 - runner_up) / 2)
    return place if is_clear[alive].float().mean() >= _LEAST_CLEAR_SHARE else None
