"""Which of a large suspect's tensors are an unmarked model's, judged by a few values of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fedseal.formats.lazy_weights import Entries, LazyWeights

_FARTHEST = 0.5
"""The squared distance, as a share of a tensor's own square. Unrelated tensors have about 2."""


@dataclass
class Resemblance:
    """How the probed tensors of a model stand in a suspect."""

    in_place: Entries = field(default_factory=dict)
    moved: Entries = field(default_factory=dict)
    """Those that the suspect has under other names, as when layers were dropped or doubled."""
    unrecognised: list[str] = field(default_factory=list)
    """Those that are like none of the suspect's tensors, though it has some of their shape."""
    is_plain: bool = True
    """Whether each is in its place, or was simply left out."""


def resemblance_of(
    suspect: LazyWeights, rounds: Sequence[LazyWeights], probes: Mapping[str, range]
) -> Resemblance:
    found, shapes = Resemblance(), rounds[-1].shapes
    strangers = {n for n, shape in suspect.shapes.items() if shape[1:] and shapes.get(n) != shape}

    def is_like(candidate: str, name: str) -> bool:
        probe = probes[name]
        values = suspect.ranges(candidate)(probe.start, probe.stop).float()
        owns = (model.ranges(name)(probe.start, probe.stop).float() for model in reversed(rounds))
        return any(_is_near(values, own) for own in owns)

    for name in probes:
        if suspect.shapes.get(name) == shapes[name] and is_like(name, name):
            found.in_place[name] = suspect.entries[name]
    for name in sorted(probes.keys() - found.in_place.keys()):
        found.is_plain &= name not in suspect and not strangers
        alike = [other for other, shape in suspect.shapes.items() if shape == shapes[name]]
        others = [other for other in alike if other != name and other not in found.in_place]
        others.sort(key=lambda other: other.split(".")[-2:] != name.split(".")[-2:])
        # Decoding whole tensors to compare a few values of each would take hours.
        others = [other for other in others if suspect.entries[other].read_range]
        if match := next((other for other in others if is_like(other, name)), None):
            found.moved[name], found.is_plain = suspect.entries[match], False
        elif name in alike or not strangers.isdisjoint(alike):
            found.unrecognised.append(name)
    return found


def _is_near(found: Tensor, own: Tensor) -> bool:
    return bool((found - own).square().sum() <= _FARTHEST * own.square().sum())
