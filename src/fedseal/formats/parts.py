"""Which parts of a reference a suspect holds: an EMA, a fold or one model of a pipeline."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import islice

from fedseal.formats.names import IN_LAYER, flat_name, suffixes
from fedseal.models.layout import Shapes

_DEEPEST_PART = 5


@dataclass(frozen=True)
class Parts:
    """The parts of a reference that a suspect has, by names and shapes alone."""

    prefixes: list[str]
    """What the names of each part begin with. The first is empty, for the whole reference."""
    are_most_of_it: bool
    """Whether most of the suspect lies in parts that it has most of."""


def parts_in(present: Shapes, wanted: Shapes) -> Parts:
    """A block is no part while the suspect has more of the model around it."""
    holders = defaultdict(list)
    for name, shape in present.items():
        for prefix, rest in islice(suffixes(flat_name(name)), _DEEPEST_PART):
            # A layer that the reference lacks was stacked on, and is no copy of each of its own.
            if ("." in rest or not prefix) and not IN_LAYER.fullmatch(prefix):
                holders[rest, shape].append((prefix, name))
    # For a prefix in the reference and one in the suspect, the names that then correspond.
    matches: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    part_sizes: Counter[str] = Counter()
    for own, shape in wanted.items():
        for part, rest in islice(suffixes(own), _DEEPEST_PART):
            part_sizes[part] += math.prod(shape)
            for prefix, name in holders.get((flat_name(rest), shape), ()):
                matches[part, prefix][name] = own
    sizes = {key: sum(math.prod(present[name]) for name in match) for key, match in matches.items()}
    largest: dict[str, int] = {}
    chosen: dict[tuple[str, str], dict[str, str]] = {}
    explained: set[str] = set()
    for key in sorted(matches, key=lambda key: (-sizes[key], len(key[0]))):
        match, size = matches[key], sizes[key]
        rival = max(largest.setdefault(name, size) for name in match)
        if 2 * size <= rival:
            continue
        if has_most := 2 * size > part_sizes[key[0]]:
            explained |= match.keys()
        is_new = not any(match.items() <= other.items() for other in chosen.values())
        if is_new and (has_most or not key[0]):
            chosen[key] = match
    share = sum(math.prod(present[name]) for name in explained)
    prefixes = list(dict.fromkeys(["", *(part for part, _ in chosen)]))
    return Parts(prefixes, 2 * share > sum(map(math.prod, present.values())))
