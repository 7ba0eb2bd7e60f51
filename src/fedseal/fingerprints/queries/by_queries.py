"""Tracing a suspect of which only answers are seen."""

from dataclasses import replace

from fedseal.fingerprints.decision import Score, decide, with_conclusiveness
from fedseal.fingerprints.history import History
from fedseal.fingerprints.queries.evidence import scores_at_each_test_point
from fedseal.fingerprints.queries.growth import Growth
from fedseal.fingerprints.queries.inquiry import Inquiry
from fedseal.fingerprints.queries.opening import QueryOptions, open_inquiry
from fedseal.fingerprints.result import SUPPLIED_NOTE, Trace
from fedseal.fingerprints.unrecorded_mean import perhaps_senders
from fedseal.suspects.suspect import Suspect

_CLEAR = 12.0
"""Past this score a result is conclusive, and a colluder with an equal share has shown too."""
_NOTABLE, _WORTH_FOLLOWING = 0.01, 0.1
"""The chances that luck alone makes a score stand out so much that it is reported, or pursued."""


def trace_queries(
    suspect: Suspect, history: History, options: QueryOptions, methods: int = 1
) -> Trace:
    """`methods` counts the ways, this one included, in which the suspect was tested."""
    latest = history.issued[-1]
    inquiry, architecture = open_inquiry(suspect, latest, options, history.folder)
    alike = [m for m in history.models if m.marking.scales.keys() == latest.marking.scales.keys()]
    left_out = len(history.models) - len(alike)
    history = replace(history, models=tuple(alike))
    pairs = sum(len(model.secrets) for model in alike)
    # Every test point and round is corrected for, also those that were not reached.
    tries = methods * len(inquiry.test_points) * pairs
    best: dict[tuple[str, str], Score] = {}
    growth = Growth(pairs)
    tests = scores_at_each_test_point(inquiry, architecture, alike, options.on_direction)
    for count, scores in tests:
        for score in scores:
            key = score.recipient, score.model_id
            best[key] = max(best.get(key, score), score, key=lambda score: score.unexplained)
        senders = perhaps_senders(history, list(best.values()))
        found = decide(history, list(best.values()), inquiry.method, tries, senders)
        growth.add(count, scores)
        notable = growth.standing_out(_NOTABLE, apart_from=found.recipients)
        clear = [leak.recipient for leak in found.leaks if leak.z > _CLEAR]
        if clear and len(clear) == len(found.leaks) and not notable:
            break
        if inquiry.usual_count and count >= inquiry.usual_count:
            followed = growth.standing_out(_WORTH_FOLLOWING, apart_from=clear)
            if not any(map(growth.is_rising, followed)):
                break
    notes = [*found.notes, *inquiry.finish()]
    if (notable or not found.leaks) and not found.undecided:
        notes.append(_advice(inquiry, count, growth, notable, found.threshold or 0.0))
    if inquiry.saved_at:
        notes.append(f"The answers to {count} {inquiry.unit} are saved in {inquiry.saved_at}.")
    if not inquiry.answers_supplied_by_user:
        found = with_conclusiveness(found, history, found.scores)
    elif found.leaks:
        notes.append(SUPPLIED_NOTE)
    cause = f"{left_out} models on record have other layers than the latest, and were not tried."
    return replace(found, notes=tuple(notes), unchecked=(cause,) if left_out else ())


def _advice(
    inquiry: Inquiry, count: int, growth: Growth, notable: list[str], threshold: float
) -> str:
    """`notable` has those who stand out and are not named, the highest first."""
    if not notable:
        return (
            f"After {count} {inquiry.unit}, no score stands out from chance. More are unlikely to "
            f"help, unless they are several times as many."
        )
    highest = notable[0]
    if not growth.is_rising(highest):
        earlier_count, earlier = growth.earlier(highest)
        return (
            f"One score stands out without naming its recipient, and it has stopped growing: it "
            f"was {earlier:.1f} after {earlier_count} {inquiry.unit}, and is "
            f"{growth.latest(highest):.1f} after {count}. More are unlikely to help."
        )
    needed = growth.count_for(highest, 1.2 * threshold)
    how = " Raise --queries, and give the saved answers as --answers." if inquiry.saved_at else ""
    return (
        f"One score stands out without naming its recipient. More {inquiry.unit} are likely to "
        f"help: about {float(f'{needed:.2g}'):.0f} in all.{how}"
    )
