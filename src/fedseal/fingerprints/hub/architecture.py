"""Telling from shapes alone that a suspect is another architecture, so that none of it is read."""

import math
from collections import Counter
from collections.abc import Iterable

from fedseal.fingerprints.history import History
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.formats.matching import OtherArchitecture, shapes_of
from fedseal.formats.merging import is_adapter
from fedseal.formats.names import plain_name
from fedseal.suspects.suspect import Suspect

_LEAST_SHARED = 0.1
"""Of the smaller model's values. Narrower MLPs and a new vocabulary still leave more than this."""


def require_like_architecture(suspect: Suspect, history: History) -> None:
    """Names do not count, since a thief can change them."""
    sets = suspect.weight_sets()
    if suspect.stored.doubts or any(_may_fit(one.weights, history) for one in sets):
        return
    raise OtherArchitecture(
        f"{suspect.name} is another architecture: it lacks the fingerprinted shapes."
    )


def has_marked_names(suspect: Suspect, history: History) -> bool:
    """Whether it has most of the fingerprinted tensors by name, in whatever shapes."""
    names = {plain_name(name) for one in suspect.weight_sets() for name in one.weights}
    marked = (set(map(plain_name, model.marking.scales)) for model in history.issued)
    return any(2 * len(own & names) > len(own) for own in marked)


def _may_fit(weights: LazyWeights, history: History) -> bool:
    # An adapter's shapes are not those of its base, nor a packed matrix's those of its values.
    if is_adapter(weights, {}) or any(entry.doubt for entry in weights.entries.values()):
        return True
    present = _counted(weights.shapes.values())
    for model in history.issued:
        shapes = shapes_of(model.weights)
        marked = _counted(shapes[name] for name in model.marking.scales)
        least = _LEAST_SHARED * min(_values(present), _values(marked))
        if is_adapter(shapes, {}) or _values(present & marked) > least:
            return True
    return False


def _counted(shapes: Iterable[tuple[int, ...]]) -> Counter[tuple[int, ...]]:
    """A matrix may be stored transposed, or as a convolution of size 1."""
    return Counter(tuple(sorted(size for size in shape if size != 1)) for shape in shapes)


def _values(counted: Counter[tuple[int, ...]]) -> int:
    return sum(map(math.prod, counted.elements()))
