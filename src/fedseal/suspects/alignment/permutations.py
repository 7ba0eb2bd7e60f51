"""Matching a suspect's units to the reference's, where that is unambiguous."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.suspects.alignment.axes import Permutation
from fedseal.suspects.alignment.units import FORMS, Probes, Units, signed

_LEAST_COSINE = 0.3
_LEAST_CLEAR_SHARE = 0.5
_CELLS_AT_ONCE = 1 << 23


def _fisher(cosines: Tensor) -> Tensor:
    return cosines.clamp(-0.99999, 0.99999).atanh()


def _leads(cosines: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of each row: by how much its best column leads, that column, and the runner-up's score."""
    top, columns = F.pad(cosines, (0, 1)).topk(2)
    best, runner_up = _fisher(top).T
    return (best - runner_up) * (top[:, 0] > _LEAST_COSINE), columns[:, 0], runner_up


def _least_lead(found: Units) -> float:
    return 0.05 + 2 / math.sqrt(found.values.shape[1])


@dataclass(frozen=True)
class Sighting:
    """Probes that each found one clear partner among a suspect's units."""

    found: Units
    probes: Probes
    form: str
    places: Tensor
    partners: Tensor

    def least_score(self, form: str) -> float:
        """What a true pair scores, and a chance pair does not."""
        runners_up = _leads(self.probes.cosines(self.found, form))[2]
        return float(runners_up.median()) + _least_lead(self.found) / 2


def likeliest(found: Units, candidates: dict[str, Probes]) -> str:
    """By a rough score, which is cheap enough for many references."""
    rough = {
        name: max(float(_leads(probes.cosines(found, form, 4))[0].mean()) for form in FORMS[1:])
        for name, probes in (candidates.items() if len(candidates) > 1 else ())
    }
    return max(candidates, key=lambda name: rough.get(name, 0))


def sight(found: Units, probes: Probes) -> Sighting | None:
    """The probes' partners, unless too few are clear. Unrelated units have no clear partners."""
    expected = len(probes.index) * min(len(found) / probes.size, 1)
    best, needed = None, max(_LEAST_CLEAR_SHARE * expected, 2)
    for form in FORMS:
        lead, partners, _ = _leads(probes.cosines(found, form))
        is_clear = lead > _least_lead(found)
        if (count := len(partners[is_clear].unique())) >= needed:
            best = Sighting(found, probes, form, probes.index[is_clear], partners[is_clear])
            needed = count + 1
        if count >= expected:
            break
    return best


def match_units(own: Units, sighting: Sighting, known: Iterable[Permutation]) -> Permutation | None:
    """The permutation, which is one of those known if that will do.

    A unit without a clear partner takes a free place in order. Giving it the most similar
    place would copy some of the reference's mark into the suspect.
    """

    def agreement(change: Permutation) -> float:
        return float((change.source[sighting.places] == sighting.partners).float().mean())

    found, best_form = sighting.found, sighting.form
    start, source = max(known, key=agreement), torch.full((len(own),), -1)
    if agreement(start) > 0.75:
        scores = (own.form(best_form) * found.form(best_form)[start.source]).sum(1)
        holds = _fisher(signed(scores, best_form)) > sighting.least_score(best_form)
        source = torch.where(holds, start.source, -1)
    for form in (best_form, *FORMS):
        if (source >= 0).sum() < min(len(found), len(own)):
            _pair_mutual_best(found, own, source, form, sighting.least_score(form))
    if (source >= 0).sum() < _LEAST_CLEAR_SHARE * min(len(found), len(own)):
        return None
    is_free = (source < 0) & torch.isin(start.source, _unused(source, len(found)))
    source = torch.where(is_free, start.source, source)
    places, unused = (source < 0).nonzero()[:, 0], _unused(source, len(found))
    source[places[: len(unused)]] = unused[: len(places)]
    return start if torch.equal(source, start.source) else Permutation(source, len(found))


def _unused(source: Tensor, found: int) -> Tensor:
    is_unused = torch.ones(found, dtype=torch.bool)
    is_unused[source[source >= 0]] = False
    return is_unused.nonzero()[:, 0]


def _pair_mutual_best(found: Units, own: Units, source: Tensor, form: str, least: float) -> None:
    """Fills places of `source` where two free units are each other's best, and good enough."""
    places, unused = (source < 0).nonzero()[:, 0], _unused(source, len(found))
    candidates = found.form(form)[unused].T
    chunks = own.form(form)[places].split(max(_CELLS_AT_ONCE // len(unused), 1))
    bests = [signed(chunk @ candidates, form).max(1) for chunk in chunks]
    scores, choices = (torch.cat(part) for part in zip(*bests))
    highest = torch.full((len(unused),), -1.0).scatter_reduce(0, choices, scores, "amax")
    winners = ((scores == highest[choices]) & (_fisher(scores) > least)).nonzero()[:, 0]
    # Identical units tie, and the first takes the partner.
    first = torch.full((len(unused),), len(places))
    first.scatter_reduce_(0, choices[winners], winners, "amin")
    source[places[first[first < len(places)]]] = unused[first < len(places)]
