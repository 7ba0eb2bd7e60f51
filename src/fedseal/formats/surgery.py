"""Layers that were dropped, doubled or moved, and tokens that were added. No secret is used."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import count, islice

from torch import Tensor
from torch.nn import functional as F

from fedseal.errors import CannotCheck
from fedseal.formats.lazy_weights import Entries, LazyWeights
from fedseal.formats.matching import MAX_COPIES, OFTEN_TIED
from fedseal.formats.names import IN_LAYER
from fedseal.formats.rearranging import end_to_end, part_of
from fedseal.wording import as_ranges

_MATRICES_COMPARED, _VALUES_COMPARED, _LEAST_VALUES = 4, 4096, 128
_RELATED, _UNMOVED = 0.4, 0.9
_CLEARLY_NEARER = 0.05
_MAX_LAYERS = 1024
_Stack = dict[int, dict[str, str]]
"""For each layer's number, its tensors' names by what follows that number."""
_Starts = dict[tuple[str, tuple[int, ...]], Tensor]
"""The first values of a few of a layer's matrices, by that part of their names and their shapes."""


@dataclass(frozen=True)
class Restored:
    """A suspect's tensors, under the numbers and in the shapes that they have in a reference."""

    models: list[Entries]
    """The first has each layer once. Each other one has a further use of the doubled layers."""
    changes: list[str]
    """What was done to the suspect, in sentences."""


def restored(entries: Entries, reference: LazyWeights) -> Restored:
    """The suspect has the reference's names. Layers are told apart by their first values."""
    suspect, own_stacks = LazyWeights(entries, must_be_finite=False), _stacks(reference)
    models, changes = [dict(entries)], []
    for name, stack in _stacks(entries).items():
        own_stack = own_stacks.get(name, {})
        starts = {number: _starts(reference, layer) for number, layer in own_stack.items()}
        origins = _origins(suspect, stack, {n: own for n, own in sorted(starts.items()) if own})
        if not origins:
            continue
        uses = _uses(stack, origins)
        changes += _described(stack, starts, origins, uses, name * (len(own_stacks) > 1))
        for tensors in stack.values():
            for tensor in tensors.values():
                del models[0][tensor]
        for number, layers in uses.items():
            for use, layer in enumerate(layers[:MAX_COPIES]):
                models += [{} for _ in range(len(models), use + 1)]
                models[use] |= {f"{name}.{number}.{r}": entries[t] for r, t in stack[layer].items()}
    changes += _fit_vocabulary(models[0], reference)
    return Restored(models, changes)


def _stacks(names: Iterable[str]) -> dict[str, _Stack]:
    stacks: dict[str, _Stack] = defaultdict(lambda: defaultdict(dict))
    for name in names:
        if match := IN_LAYER.fullmatch(name):
            stacks[match[1]][int(match[2])][match[3]] = name
    return stacks


def _start_of(weights: LazyWeights, name: str, values: int = _VALUES_COMPARED) -> Tensor:
    start = weights.ranges(name)(0, min(weights.entries[name].size, values))
    return F.normalize(start.float().nan_to_num(0, 0, 0), dim=0)


def _own_start(reference: LazyWeights, name: str, values: int = _VALUES_COMPARED) -> Tensor | None:
    try:
        return _start_of(reference, name, values)
    except CannotCheck:  # a claim holds only a part of a large model
        return None


def _starts(reference: LazyWeights, layer: dict[str, str]) -> _Starts:
    matrices = [
        (rest, name)
        for rest, name in sorted(layer.items(), key=lambda item: (item[0].count("."), item[0]))
        if rest.endswith("weight") and len(reference.shapes[name]) > 1
        if reference.entries[name].size >= _LEAST_VALUES
    ]
    read = (((rest, reference.shapes[n]), _own_start(reference, n)) for rest, n in matrices)
    return dict(islice(((key, s) for key, s in read if s is not None), _MATRICES_COMPARED))


def _origins(suspect: LazyWeights, stack: _Stack, starts: dict[int, _Starts]) -> dict[int, int]:
    """For each of the suspect's layers that is clearly one of the reference's, which one."""
    start_of = cache(partial(_start_of, suspect))

    def likeness(layer: int, number: int, most: int = _MATRICES_COMPARED) -> float:
        cosines = [
            float(start_of(stack[layer][rest]) @ own)
            for (rest, shape), own in islice(starts[number].items(), most)
            if suspect.shapes.get(stack[layer].get(rest, "")) == shape
        ]
        return sum(cosines) / max(len(cosines), 1)

    origins = {}
    for layer in sorted(stack)[:_MAX_LAYERS] if starts else ():
        # One read settles the usual case, which matters where each is a request to a server.
        if layer in starts and likeness(layer, layer, most=1) > _UNMOVED:
            origins[layer] = layer
            continue
        nearest = max(starts, key=lambda n: likeness(layer, n) + _CLEARLY_NEARER * (n == layer))
        if likeness(layer, nearest) > _RELATED:
            origins[layer] = nearest
    return origins


def _uses(stack: _Stack, origins: dict[int, int]) -> dict[int, list[int]]:
    """The suspect's layers for each number. One of no known origin keeps its own, if it is free."""
    uses: dict[int, list[int]] = defaultdict(list)
    for layer, origin in origins.items():
        uses[origin].append(layer)
    free = count(max(*stack, *uses) + 10_000)
    for layer in sorted(stack.keys() - origins.keys()):
        uses[next(free) if layer in uses else layer].append(layer)
    return uses


def _described(
    stack: _Stack,
    starts: dict[int, _Starts],
    origins: dict[int, int],
    uses: dict[int, list[int]],
    name: str,
) -> list[str]:
    of_stack = f" of {name}" if name else ""

    def sentence(numbers: list[int], what: str) -> str:
        noun, verb = ("Layers", "were") if len(numbers) > 1 else ("Layer", "was")
        return f"{noun} {as_ranges(numbers)}{of_stack} {verb} {what}."

    first_uses = list(dict.fromkeys(origins.values()))
    found = {
        "dropped": [number for number, own in starts.items() if own and number not in uses],
        "doubled": [number for number, layers in uses.items() if len(layers) == 2],
        "repeated several times": [number for number, layers in uses.items() if len(layers) > 2],
        "moved": [n for n, in_order in zip(first_uses, sorted(first_uses)) if n != in_order],
    }
    counts = []
    if not all(starts.values()) and len(stack) != len(starts):  # the lists are then incomplete
        counts = [f"There are {len(stack)} layers{of_stack}, in place of {len(starts)}."]
    elif starts.keys() <= {*first_uses}:
        found["added"] = [layer for layer in stack if layer not in origins]
    return counts + [sentence(sorted(numbers), what) for what, numbers in found.items() if numbers]


def _fit_vocabulary(model: Entries, reference: LazyWeights) -> list[str]:
    """Tokens are added and removed at the end. Removed ones are zeros, as pruned weights are."""
    suspect, differences = LazyWeights(model, must_be_finite=False), []
    for name in filter(OFTEN_TIED.search, reference):
        shape, own = suspect.shapes.get(name, ()), reference.shapes[name]
        if len(own) != 2 or shape[1:] != own[1:] or shape == own or 0 in shape:
            continue
        values = min(min(shape[0], own[0]) * own[1], _VALUES_COMPARED)
        start = _own_start(reference, name, values)
        if start is not None and _start_of(suspect, name, values) @ start > _RELATED:
            entry = model[name]
            model[name] = part_of(entry, 0, own) if shape > own else end_to_end([entry], own)
            differences.append(shape[0] - own[0])
    if not differences:
        return []
    tokens = "1 token was" if abs(differences[0]) == 1 else f"{abs(differences[0]):,} tokens were"
    return [f"{tokens} {'added to' if differences[0] > 0 else 'removed from'} the vocabulary."]
