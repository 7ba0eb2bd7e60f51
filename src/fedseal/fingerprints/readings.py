"""The ways in which a suspect's weights can be set against the unmarked models. Each is one try."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from torch.nn import functional as F

from fedseal.errors import CannotCheck
from fedseal.evidence.alignment import Alignment, undisguised
from fedseal.evidence.suspects import LazyWeights, Suspect, lora_pairs, open_suspect
from fedseal.fingerprints.factors import factors_of
from fedseal.fingerprints.residuals import Residual, Sample, Unmarked, residuals_of

_RELATED = 0.5
_VALUES_COMPARED = 1 << 14


@dataclass
class Readings:
    """Each way to read a suspect, and what stood in the way of others."""

    each: list[Callable[[Sample], Iterator[Residual]]] = field(default_factory=list)
    undone: list[str] = field(default_factory=list)
    """The disguises that were undone."""
    gaps: list[str] = field(default_factory=list)
    """Why a fingerprint could be missed. If none is found, the first of these is the answer."""


def readings_of(suspect: Suspect, models: Sequence[Unmarked]) -> Readings:
    suspect.require_weights()
    found, causes = Readings(), []
    for family in _families(models):
        own = _family_readings(suspect, family)
        found.each += own.each
        found.undone += own.undone
        found.gaps += own.gaps if own.each else []
        causes += own.gaps
    if not found.each:
        raise CannotCheck(causes[-1])
    return found


def _families(models: Sequence[Unmarked]) -> list[list[Unmarked]]:
    """Models that have a matrix in common. One folder may serve several architectures."""
    families: list[tuple[set[object], list[Unmarked]]] = []
    for model in models:
        layers: set[object] = {(name, model.weights[name].shape) for name in model.marking.scales}
        if not any(layers & known for known, _ in families):
            families.append((layers, []))
        known, members = next(family for family in families if layers & family[0])
        known |= layers
        members.append(model)
    return [members for _, members in families]


def _family_readings(suspect: Suspect, models: list[Unmarked]) -> Readings:
    found = Readings()
    marked = {name for model in models for name in model.marking.scales}
    forms = {tuple((n, t.shape) for n, t in m.weights.items()): m.weights for m in models}
    pairs = list(dict.fromkeys(pair for form in forms.values() for pair in lora_pairs(form)))
    pairs = [pair for pair in pairs if {pair.a, pair.b} & marked]
    whole: Mapping[str, Tensor] = suspect.require_weights()
    seen = []
    for reference in forms.values():
        try:
            copies = suspect.copies(reference, partial=True)
        except CannotCheck as error:
            found.gaps.append(str(error))
            continue
        for copy in copies:
            if marked & copy.keys() and copy.entries not in seen:
                seen.append(copy.entries)
                found.each.append(partial(residuals_of, copy, models))
        whole = copies[0].everything
    if pairs:
        found.gaps.clear()
        for reference in filter(lora_pairs, forms.values()):
            for updates in _lora_updates(suspect, reference, found):
                found.each.append(partial(residuals_of, factors_of(updates, pairs, models), models))
        return found
    alignment = _aligned(whole, models)
    if alignment.undone and marked & alignment.weights.keys():
        found.each.append(partial(residuals_of, alignment.weights, models))
        found.undone += alignment.undone
        found.gaps.clear()
    elif not any(_covers(entries, form, marked) for entries in seen for form in forms.values()):
        lacking = min(marked - (seen[0].keys() if seen else set()), default=min(marked))
        found.gaps.append(
            f"{suspect.name} lacks most of the fingerprinted weights, such as {lacking}, or has "
            "them in another shape. It is another architecture."
        )
    else:
        found.gaps.clear()
    return found


def _covers(present: Mapping[str, object], weights: Mapping[str, Tensor], marked: set[str]) -> bool:
    sizes = {name: weights[name].numel() for name in marked if name in weights}
    return 2 * sum(sizes[name] for name in sizes if name in present) > sum(sizes.values())


def _lora_updates(
    suspect: Suspect, reference: Mapping[str, Tensor], found: Readings
) -> list[LazyWeights]:
    updates = []
    try:
        updates = suspect.lora_updates(reference)
    except CannotCheck as error:
        found.gaps.append(str(error))
    weights = suspect.require_weights()
    if suspect.base and not lora_pairs(weights):
        alignment = undisguised(weights, suspect.base.require_weights())
        if alignment.undone:
            put_back = open_suspect(LazyWeights.of(alignment.weights), base=suspect.base)
            with suppress(CannotCheck):  # the adapted layers may not be among those put back
                updates += put_back.lora_updates(reference)
                found.undone += alignment.undone
                found.gaps.clear()
    return updates


def _aligned(suspect: Mapping[str, Tensor], models: list[Unmarked]) -> Alignment:
    """Against the round that the suspect is most like, which a disguise hides at first."""
    nearest = _nearest(suspect, models)
    places = dict.fromkeys([len(models) - 1, len(models) // 2, 0] if nearest is None else [nearest])
    for place in places:
        alignment = undisguised(suspect, models[place].weights)
        if alignment.undone and (nearest := _nearest(alignment.weights, models)) is not None:
            return alignment if nearest == place else undisguised(suspect, models[nearest].weights)
    return alignment


def _nearest(suspect: Mapping[str, Tensor], models: list[Unmarked]) -> int | None:
    likeness = [0.0] * len(models)
    names = sorted(name for name in models[-1].marking.scales if name in suspect)[:32]
    for name in names:
        found = suspect[name]
        for place, model in enumerate(models):
            if name in model.weights and model.weights[name].shape == found.shape:
                first, second = (
                    tensor.reshape(-1)[:_VALUES_COMPARED].double()
                    for tensor in (found, model.weights[name])
                )
                likeness[place] += float(F.cosine_similarity(first, second, 0)) / len(names)
    return likeness.index(max(likeness)) if max(likeness) > _RELATED else None
