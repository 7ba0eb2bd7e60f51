"""Tracing a suspect of which only answers are seen."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import NormalDist
from typing import Any

from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.evidence.statistics import THRESHOLD, corrected
from fedseal.evidence.suspects import Source
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.marking import Marking, model_hash, tensor_hashes
from fedseal.fingerprints.queries.evidence import Candidate, scores_at_each_test_point
from fedseal.fingerprints.queries.inquiry import Inquiry
from fedseal.fingerprints.queries.opening import QueryOptions, open_inquiry
from fedseal.fingerprints.result import Score, Trace, chance_of, decide
from fedseal.fingerprints.scoring import CopyScore

_CLEAR = 12.0
"""Past this score a result is conclusive, and a colluder with an equal share has shown too."""
_NOTABLE = 0.01
_PICKED = (
    "The answers or the prompts were supplied, and whoever knows the offsets could have picked "
    "them to suit. Only the suspect's answers to fedseal's own queries are conclusive."
)


def trace_queries(
    suspect: Source, keeper: KeeperFolder, options: QueryOptions, methods: int = 1
) -> Trace:
    candidates = [
        Candidate(m.marking, m.weights, {n: keeper.secret_of(n) for n in m.recipients})
        for m in keeper.models.values()
        if m.stored
    ]
    issued = [candidate for candidate in candidates if candidate.secrets]
    if not issued:
        raise CannotCheck(f"{keeper.path} holds no model of which a copy was issued.")
    inquiry, architecture = open_inquiry(suspect, issued[-1], options, keeper.path)
    candidates, unchecked = _runnable(candidates, issued[-1])
    pairs = sum(len(candidate.secrets) for candidate in candidates)
    best: dict[tuple[str, str], Score] = {}
    for count, scores in scores_at_each_test_point(inquiry, architecture, candidates):  # noqa: B007
        for score in scores:
            key = score.recipient, score.model_id
            best[key] = max(best.get(key, score), score, key=lambda score: score.z)
        # Every look and round is corrected for, also those that were not reached.
        forms = methods * max(
            len(inquiry.test_points) * math.ceil(pairs / len(best)), min(len(candidates), 2)
        )
        found = decide(keeper, list(best.values()), forms, inquiry.method)
        unnamed = max((s.z for s in scores if s.recipient not in found.recipients), default=0.0)
        is_notable = chance_of(unnamed) * pairs < _NOTABLE
        if found.leaks and min(leak.z for leak in found.leaks) > _CLEAR and not is_notable:
            break
    notes = [*found.notes, *inquiry.finish()]
    if is_notable or not found.leaks:
        notes.append(_advice(inquiry, count, unnamed, is_notable, found.tries))
    if inquiry.saved_at:
        notes.append(f"The answers to {count} {inquiry.unit} are saved in {inquiry.saved_at}.")
    if found.leaks and inquiry.answers_supplied_by_user:
        leaks = tuple(replace(leak, conclusive=False) for leak in found.leaks)
        found, notes = replace(found, leaks=leaks, conclusive=False), [*notes, _PICKED]
    if any(model.recipients and not model.stored for model in keeper.models.values()):
        unchecked.append("The disk budget dropped some models, so their copies cannot be traced.")
    return replace(found, notes=tuple(notes), unchecked=tuple(unchecked))


def _runnable(candidates: list[Candidate], last: Candidate) -> tuple[list[Candidate], list[str]]:
    alike = [c for c in candidates if c.marking.scales.keys() == last.marking.scales.keys()]
    left_out = len(candidates) - len(alike)
    cause = f"{left_out} models on record have other layers than the latest, and were not tried."
    return alike, [cause] * bool(left_out)


def _advice(inquiry: Inquiry, count: int, highest: float, is_notable: bool, tries: int) -> str:
    """A true score grows as the square root of the evidence, and chance does not grow."""
    if not is_notable:
        return (
            f"After {count} {inquiry.unit}, no score stands out from chance. More are unlikely to "
            f"help, unless they are several times as many."
        )
    needed = count * (1.2 * NormalDist().inv_cdf(THRESHOLD / tries) / highest) ** 2
    how = " Raise --queries, and give the saved answers as --answers." * bool(inquiry.saved_at)
    return (
        f"One score stands out without naming its recipient. More {inquiry.unit} are likely to "
        f"help: about {float(f'{needed:.2g}'):.0f} in all.{how}"
    )


def score_by_queries(
    suspect: Source,
    weights: Mapping[str, Tensor],
    marking: Marking,
    secret: bytes,
    **options: Any,
) -> CopyScore:
    """The test of one copy, which an arbiter can repeat. It takes any of `QueryOptions`."""
    if model_hash(tensor_hashes(weights)) != marking.sha256:
        raise CannotCheck("The unmarked model does not match the hash that seeded its offsets.")
    candidate = Candidate(marking, lambda: weights, {"": secret})
    inquiry, architecture = open_inquiry(suspect, candidate, QueryOptions(**options))
    z = -math.inf
    for _, (score,) in scores_at_each_test_point(inquiry, architecture, [candidate]):
        if (z := max(z, score.z)) > _CLEAR:
            break
    inquiry.finish()
    test_points = len(inquiry.test_points)
    return CopyScore(
        z, 0.0, test_points, corrected(chance_of(z), test_points), inquiry.answers_supplied_by_user
    )
