"""The usual test, on a few secret ranges of a model that is not downloaded.

The ranges follow from the keeper's secret and the commit, and no recipient's noise plays a part
in drawing them. So an innocent's score stays standard normal, and the p-values exact.
"""

import math
from collections import Counter
from dataclasses import replace

from fedseal.errors import CannotCheck
from fedseal.expansion import derive_secret
from fedseal.fingerprints.by_weights import trace_weights
from fedseal.fingerprints.correlation import chance_of
from fedseal.fingerprints.history import History
from fedseal.fingerprints.hub.combining import as_one_of
from fedseal.fingerprints.hub.whole_matrices import matrices_to_fetch, with_only
from fedseal.fingerprints.readings import readings_of
from fedseal.fingerprints.residuals import Sample
from fedseal.fingerprints.result import Trace
from fedseal.fingerprints.sampling import Extent, Sampling
from fedseal.statistics import CONCLUSIVE, corrected
from fedseal.suspects.hub.client import RateLimited
from fedseal.suspects.suspect import Suspect

EXTENTS = (Extent(1 << 21, tensors=16), Extent(1 << 23, tensors=64))
MOST_BYTES, MOST_REQUESTS = 48_000_000, 600
"""For one model, with its headers."""
_STANDS_OUT = 0.05
"""The corrected p-value at which more is read."""
_FAINTEST_SHARE = 0.2
"""Screening says "nobody" only if it would have shown this much of a copy."""
_MARGIN = 2
"""A score that is expected to pass the threshold by this much does so 98 times in 100."""


class Unsettled(CannotCheck):
    """Screening named nobody, and could have missed somebody."""


def is_sure(found: Trace) -> bool:
    return any(p_value <= CONCLUSIVE for p_value in found.p_values)


def screen(suspect: Suspect, history: History) -> Trace:
    """Reads a larger sample if somebody stands out in the first, or if that is too noisy."""
    if any(one.is_adapter for one in suspect.weight_sets()):
        raise Unsettled(f"{suspect.name} is an adapter, which is tested whole.")
    seed = derive_secret(history.screening_seed, f"hub/{suspect.name}")
    history = replace(history, screening_seed=seed)
    if matrices := matrices_to_fetch(suspect, history):
        suspect = with_only(suspect, matrices)
    for extent in EXTENTS:
        sampled = replace(history, sampling=Sampling(extent, seed, matrices))
        found = _traced(suspect, sampled)
        doubtful = _standing_out(found)
        if found.undecided or (is_sure(found) and not doubtful):
            return found
        if not doubtful:
            faintest = _faintest_share(suspect, sampled, found)
            if faintest <= _FAINTEST_SHARE:
                note = (
                    "A secret sample of the weights was screened, which would have shown "
                    f"{100 * faintest:.2g}% of a copy's fingerprint."
                )
                return replace(found, notes=(*found.notes, note))
    if found:
        return found
    cause = "Somebody stands out in" if doubtful else "There is too much noise in"
    raise Unsettled(f"{cause} the sample of {suspect.name}.")


def _traced(suspect: Suspect, history: History) -> Trace:
    try:
        return as_one_of(trace_weights(suspect, history), len(EXTENTS))
    except RateLimited:
        raise
    except CannotCheck as error:
        raise Unsettled(str(error)) from None


def _standing_out(found: Trace) -> bool:
    """Whether any score is too high to ignore, and too low to be conclusive."""
    chances = (corrected(chance_of(z), found.tries) for z in found.scores.values())
    return any(CONCLUSIVE < chance <= _STANDS_OUT for chance in chances)


def _faintest_share(suspect: Suspect, history: History, found: Trace) -> float:
    """The least share of an offset that the ranges which were read would have named."""
    readings = readings_of(suspect, history.models, history.sampling)
    if readings.limits:
        raise Unsettled(f"Some tensors of {suspect.name} are unlike yours, and may be disguised.")
    if _has_further_layers(suspect, history):
        raise Unsettled(f"{suspect.name} has more layers than yours, which were not screened.")
    sample = Sample([model.marking.id for model in history.issued])
    squared_scores: dict[tuple[int, str], float] = {}
    for place, reading in enumerate(readings.each):
        for residual in reading(sample):
            values, key = residual.values[0], (place, residual.marking.id)
            count = values.numel() if residual.unpruned is None else int(residual.unpruned.sum())
            # A whole offset has a variance of 1 here, so it would score sqrt(count / variance).
            variance = max(float(values.square().sum()) / max(count, 1), 1.0)
            squared_scores[key] = squared_scores.get(key, 0.0) + count / variance
    whole = math.sqrt(max(squared_scores.values(), default=0.0))
    return ((found.threshold or math.inf) + _MARGIN) / max(whole, 1e-30)


def _has_further_layers(suspect: Suspect, history: History) -> bool:
    """The sample is drawn from the keeper's tensors, so it misses layers that were added."""
    present = Counter(suspect.weight_sets()[0].weights.shapes.values())
    known, marked = Counter[tuple[int, ...]](), set[tuple[int, ...]]()
    for model in history.issued:
        known |= Counter(model.lazy.shapes.values())
        marked |= {model.lazy.shapes[name] for name in model.marking.scales}
    # A tied vocabulary may be stored twice.
    further = [(s, n) for s, n in (present - known).items() if s in marked]
    return any(count > 1 or known[shape] > 1 for shape, count in further)
