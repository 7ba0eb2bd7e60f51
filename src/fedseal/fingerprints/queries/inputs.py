"""The queries: random inputs of the examples' form. No secret goes into them.

Random inputs reveal more than real ones. They differ more from each other, and a thief's training
changes the answers to them less, compared with what the offset changes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.models.calls import Inputs, map_tensors, tensors_in
from fedseal.suspects.batches import count_of, joined, rows_of, slices

_BRIGHT_SHARE = 0.15
_ENOUGH_FOR_COLUMNS = 8
_NEWTON_STEPS = 3
_CANDIDATES_PER_TIE = 4
_WORDS_PER_TEXT = 6


def as_batch(examples: Any) -> Inputs:
    """The user's examples as tensors on the CPU, with floats in single precision."""

    def tensor(value: Any) -> Tensor:
        if not isinstance(value, Tensor | np.ndarray) or not value.ndim or not len(value):
            raise CannotCheck("The examples must be a batch: a tensor, or a tuple or dict of them.")
        found = torch.as_tensor(value).detach().cpu()
        if not found.isfinite().all():
            raise CannotCheck("The examples hold NaN or infinite values.")
        return found.float() if found.is_floating_point() else found

    if isinstance(examples, Mapping) and examples:
        return {name: tensor(value) for name, value in examples.items() if name != "labels"}
    if isinstance(examples, tuple | list) and examples:
        return tuple(map(tensor, examples))
    return tensor(examples)


def token_examples(tokenizer: Any) -> Inputs:
    """Short texts that span the vocabulary, for a text model that came without examples."""
    batch = dict(tokenizer([" ".join(["a"] * _WORDS_PER_TEXT)] * 2, return_tensors="pt"))
    batch["input_ids"][:, 1] = torch.tensor([0, tokenizer.vocab_size - 1])
    return batch


def random_inputs(examples: Inputs, count: int, generator: torch.Generator) -> Inputs:
    if not (isinstance(examples, Mapping) and "input_ids" in examples):
        return map_tensors(lambda tensor: _random_like(tensor, count, generator), examples)
    ids = examples["input_ids"]
    used = examples.get("attention_mask", torch.ones_like(ids)).bool()
    longest = int(used.sum(1).argmax())
    inputs = rows_of(examples, torch.full((count,), longest))
    places = used[longest].nonzero()[:, 0]
    places = places[1:-1] if len(places) > 2 else places  # the ends hold special tokens
    inputs["input_ids"][:, places] = torch.randint(
        int(ids.min()), int(ids.max()) + 1, (count, len(places)), generator=generator
    ).to(ids)
    return inputs


def _bounds(examples: Tensor) -> tuple[Tensor, Tensor]:
    values = examples.float() if examples.is_floating_point() else examples.double()
    if values.ndim == 2 and len(values) >= _ENOUGH_FOR_COLUMNS:
        return values.amin(0), values.amax(0)
    low, high = values.min(), values.max()
    if examples.is_floating_point() and (low == high or (low >= 0 and high <= 1)):
        return low.clamp(max=0), high.clamp(min=1)
    return low, high


def _random_like(examples: Tensor, count: int, generator: torch.Generator) -> Tensor:
    low, high = _bounds(examples)
    uniform = torch.rand((count, *examples.shape[1:]), generator=generator)
    if examples.ndim >= 4:
        return torch.where(uniform < _BRIGHT_SHARE, high, low).to(examples)
    if not examples.is_floating_point():
        return (low + uniform * (high - low + 1)).floor().minimum(high).to(examples)
    return low + (1.5 * uniform - 0.25).clamp(0, 1) * (high - low)


def tied_inputs(
    examples: Inputs, count: int, generator: torch.Generator, scores: Callable[[Inputs], Tensor]
) -> Inputs:
    """Random inputs on which the two best of `scores` nearly tie, so that a label tells most."""

    def lead(inputs: Inputs) -> Tensor:
        best = scores(inputs).topk(2).values
        return best[:, 0] - best[:, 1]

    if any(tensor.is_floating_point() for tensor in tensors_in(examples)):
        starts = random_inputs(examples, count, generator)
        return joined([_moved_to_tie(rows_of(starts, r), examples, lead) for r in slices(count)])
    pool = random_inputs(examples, _CANDIDATES_PER_TIE * count, generator)
    with torch.no_grad():
        leads = torch.cat([lead(rows_of(pool, rows)) for rows in slices(count_of(pool))])
    return rows_of(pool, leads.argsort()[:count])


def _moved_to_tie(inputs: Inputs, examples: Inputs, lead: Callable[[Inputs], Tensor]) -> Inputs:
    pairs = [p for p in zip(tensors_in(inputs), tensors_in(examples)) if p[0].is_floating_point()]
    values, bounds = (
        [tensor.requires_grad_() for tensor, _ in pairs],
        [_bounds(e) for _, e in pairs],
    )
    for _ in range(_NEWTON_STEPS):
        gap = lead(inputs)
        if not gap.requires_grad:
            break
        slopes = torch.autograd.grad(gap.sum(), values, allow_unused=True, materialize_grads=True)
        with torch.no_grad():
            steps = [
                slope * (high - low) ** 2 * torch.where(slope > 0, x > low, x < high)
                for x, slope, (low, high) in zip(values, slopes, bounds)
            ]
            fall = sum((a * b).reshape(len(gap), -1).sum(1) for a, b in zip(steps, slopes))
            length = (gap / fall).nan_to_num(0, 0, 0)
            for x, step, (low, high) in zip(values, steps, bounds):
                x.sub_(step * length.view(-1, *[1] * (x.ndim - 1))).clamp_(low, high)
    for x, (low, high) in zip(values, bounds):
        x.requires_grad_(False)
        if x.ndim >= 4:  # an image may travel as bytes
            x.copy_(low + ((x - low) / (high - low) * 255).round() / 255 * (high - low))
    return inputs
