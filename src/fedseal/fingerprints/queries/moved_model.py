"""An unmarked language model with a move of its weights, which is kept in units of the offset."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fedseal.fingerprints.queries.linear_layers import head_of, linear_layers
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.fingerprints.queries.tokens import Passage
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.models.weights import Weights

_MOST_GRADIENTS_KEPT = 400_000_000
"""A larger model's gradient is computed twice, once for its length, and is never whole."""


def written_logits(
    surrogate: Surrogate, batch: Sequence[Passage], weights: Weights | None = None
) -> Tensor:
    """The model's logits for each token that the suspect wrote."""
    longest = max(len(passage.ids) for passage in batch)
    # Padding comes last, where a causal model's earlier places cannot see it.
    ids = torch.tensor([p.ids + p.ids[-1:] * (longest - len(p.ids)) for p in batch])
    places = torch.arange(1, longest)
    ends = torch.tensor([len(p.ids) for p in batch])[:, None]
    starts = ends - torch.tensor([p.written for p in batch])[:, None]
    is_written = (starts <= places) & (places < ends)
    inputs = {"input_ids": ids[:, :-1], "attention_mask": torch.ones_like(ids[:, 1:])}
    if (head := head_of(surrogate.module)) is None:
        return surrogate.run(inputs, weights)[is_written]
    # The head is the largest layer, and the prompt's logits are of no use.
    with head.register_forward_pre_hook(lambda _, given: given[0][is_written][None]):
        return surrogate.run(inputs, weights)[0]


class MovedModel:
    """Runs the moved model, and moves it on along the gradient of a batch.

    A `LinearLayer`'s move is applied beside its weights, because 16 bits would round it away. Its
    gradient is made from its inputs and its outputs' slopes, one layer at a time.
    """

    def __init__(self, surrogate: Surrogate) -> None:
        self._surrogate, self._layers = surrogate, linear_layers(surrogate.module)
        names = set(surrogate.marked)
        if self._layers:  # the vocabulary is a large share of the weights, with a faint offset
            names = names - _vocabulary_in(surrogate.module) or names
        self._moves = {
            name: torch.zeros_like(weights, dtype=self._type_of_move(name))
            for name, weights in surrogate.weights.items()
            if name in names
        }
        self.size = sum(move.numel() for move in self._moves.values())
        self._leaves: Weights = {}
        self._passes: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._kept: list[tuple[str, Tensor, float]] = []

    def logits(self, batch: Sequence[Passage]) -> Tensor:
        """For each written token. Call `backward` on them, and then `gradient_length` or `step`."""
        self._leaves = {
            name: self._moved(name).requires_grad_()
            for name in self._moves
            if name not in self._layers
        }
        for name in self._layers.keys() & self._moves.keys():
            self._layers[name].amend = partial(self._amended, name)
        try:
            return written_logits(self._surrogate, batch, self._leaves)
        finally:
            for layer in self._layers.values():
                layer.amend = None

    @torch.no_grad()
    def gradient_length(self) -> float:
        if self.size <= _MOST_GRADIENTS_KEPT:
            self._kept = list(self._gradients())
        lengths = (
            factor * float(torch.linalg.vector_norm(values.float()))
            for _, values, factor in self._kept or self._gradients()
        )
        return math.hypot(*lengths)

    @torch.no_grad()
    def step(self, size: float) -> None:
        """Adds the gradient times `size` to the move, and forgets the batch."""
        for name, values, factor in (self._kept or self._gradients()) if size else ():
            self._moves[name].add_(values, alpha=size * factor)
        self._leaves, self._kept = {}, []
        self._passes.clear()

    def direction(self) -> LazyWeights:
        """The move under the names of the offsets. It changes with the next step."""
        flat = LazyWeights.of(self._surrogate.by_offset(self._moves))
        entries = {name: entry.as_type(torch.float32) for name, entry in flat.entries.items()}
        return LazyWeights(entries, must_be_finite=False)

    def _type_of_move(self, name: str) -> torch.dtype:
        is_half = name in self._layers and self._surrogate.weights[name].element_size() == 2
        return torch.bfloat16 if is_half else torch.float32

    def _moved(self, name: str) -> Tensor:
        unmarked = self._surrogate.weights[name].float()
        return unmarked.addcmul(self._moves[name], self._surrogate.amplitudes(name))

    def _amended(self, name: str, inputs: Tensor, outputs: Tensor) -> Tensor:
        layer = self._layers[name]
        rows = inputs.detach().flatten(0, -2).to(layer.precision)
        change, factor = self._in_weights(name, self._moves[name].to(layer.precision, copy=True))
        outputs = outputs.add((rows @ layer.as_matrix(change).T).view_as(outputs), alpha=factor)

        def keep(slopes: Tensor) -> None:
            self._passes[name].append((rows, slopes.flatten(0, -2).to(layer.precision)))

        outputs.requires_grad_().register_hook(keep)
        return outputs

    def _in_weights(self, name: str, values: Tensor) -> tuple[Tensor, float]:
        """Multiplies the values by their amplitudes in place, but for a factor that is returned."""
        marking, offset = self._surrogate.marking, self._surrogate.marked[name]
        if offset in marking.relative:
            values.mul_(self._surrogate.weights[name])
        return values, marking.scales[offset]

    def _gradients(self) -> Iterator[tuple[str, Tensor, float]]:
        """Each tensor's name, and its gradient as values and a factor."""
        for name, leaf in self._leaves.items():
            if leaf.grad is not None:
                yield name, *self._in_weights(name, leaf.grad.clone())
        for name, passes in self._passes.items():
            inputs, slopes = (torch.cat(parts) for parts in zip(*passes))
            layer = self._layers[name]
            gradient = inputs.T @ slopes if layer.is_transposed else slopes.T @ inputs
            yield name, *self._in_weights(name, gradient)


def _vocabulary_in(module: nn.Module) -> set[str]:
    head = head_of(module)
    layers = module.named_modules()
    return {f"{n}.weight" for n, own in layers if own is head or isinstance(own, nn.Embedding)}
