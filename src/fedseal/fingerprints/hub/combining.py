"""Several traces are several chances to name an innocent, so their p-values are corrected."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist

from fedseal.fingerprints.result import Leak, Trace
from fedseal.statistics import CONCLUSIVE, THRESHOLD, corrected


def as_one_of(found: Trace, traces: int) -> Trace:
    """A recipient whose p-value no longer passes is not named."""
    leaks = []
    for leak in found.leaks:
        if (p_value := corrected(leak.p_value, traces)) <= THRESHOLD:
            conclusive = leak.conclusive and p_value <= CONCLUSIVE
            leaks.append(replace(leak, p_value=p_value, conclusive=conclusive))
    return _with_leaks(found, leaks, found.tries * traces)


def merged(traces: Sequence[Trace]) -> Trace:
    """Each recipient's best result, in traces that have been corrected for their number."""
    leaks: dict[str, Leak] = {}
    for leak in sorted((leak for one in traces for leak in one.leaks), key=lambda leak: -leak.z):
        leaks.setdefault(leak.recipient, leak)
    names = dict.fromkeys(name for one in traces for name in one.scores)
    leading = max(traces, key=lambda one: (bool(one), max(one.scores.values(), default=0.0)))
    together = replace(
        leading,
        scores={name: max(one.scores.get(name, 0.0) for one in traces) for name in names},
        undecided=max(one.undecided for one in traces),
        unchecked=tuple(dict.fromkeys(cause for one in traces for cause in one.unchecked)),
        notes=tuple(dict.fromkeys(note for one in traces for note in one.notes)),
    )
    return _with_leaks(together, list(leaks.values()), leading.tries)


def _with_leaks(found: Trace, leaks: Sequence[Leak], tries: int) -> Trace:
    return replace(
        found,
        leaks=tuple(leaks),
        recipients=tuple(leak.recipient for leak in leaks),
        p_values=tuple(leak.p_value for leak in leaks),
        conclusive=bool(leaks) and all(leak.conclusive for leak in leaks),
        tries=tries,
        threshold=-NormalDist().inv_cdf(THRESHOLD / tries),
    )
