"""Tracing a suspect of which only answers are seen."""

from dataclasses import replace

from fedseal.fingerprints.correlation import chance_of
from fedseal.fingerprints.decision import Score, decide, with_conclusiveness
from fedseal.fingerprints.history import History
from fedseal.fingerprints.queries.evidence import scores_at_each_test_point
from fedseal.fingerprints.queries.inquiry import Inquiry
from fedseal.fingerprints.queries.opening import QueryOptions, open_inquiry
from fedseal.fingerprints.result import SUPPLIED_NOTE, Trace
from fedseal.fingerprints.unrecorded_mean import perhaps_senders
from fedseal.suspects.suspect import Suspect

_CLEAR = 12.0
"""Past this score a result is conclusive, and a colluder with an equal share has shown too."""
_NOTABLE = 0.01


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
    tests = scores_at_each_test_point(inquiry, architecture, alike, options.on_direction)
    for count, scores in tests:  # noqa: B007
        for score in scores:
            key = score.recipient, score.model_id
            best[key] = max(best.get(key, score), score, key=lambda score: score.unexplained)
        senders = perhaps_senders(history, list(best.values()))
        found = decide(history, list(best.values()), inquiry.method, tries, senders)
        others = (s.unexplained for s in scores if s.recipient not in found.recipients)
        unnamed = max(others, default=0.0)
        is_notable = 2 * chance_of(unnamed) * pairs < _NOTABLE
        if found.leaks and min(leak.z for leak in found.leaks) > _CLEAR and not is_notable:
            break
    notes = [*found.notes, *inquiry.finish()]
    if (is_notable or not found.leaks) and not found.undecided:
        notes.append(_advice(inquiry, count, unnamed, is_notable, found.threshold or 0.0))
    if inquiry.saved_at:
        notes.append(f"The answers to {count} {inquiry.unit} are saved in {inquiry.saved_at}.")
    if not inquiry.answers_supplied_by_user:
        found = with_conclusiveness(found, history, found.scores)
    elif found.leaks:
        notes.append(SUPPLIED_NOTE)
    cause = f"{left_out} models on record have other layers than the latest, and were not tried."
    return replace(found, notes=tuple(notes), unchecked=(cause,) if left_out else ())


def _advice(
    inquiry: Inquiry, count: int, highest: float, is_notable: bool, threshold: float
) -> str:
    """A true score grows as the square root of the evidence, and chance does not grow."""
    if not is_notable:
        return (
            f"After {count} {inquiry.unit}, no score stands out from chance. More are unlikely to "
            f"help, unless they are several times as many."
        )
    needed = count * (1.2 * threshold / highest) ** 2
    how = " Raise --queries, and give the saved answers as --answers." if inquiry.saved_at else ""
    return (
        f"One score stands out without naming its recipient. More {inquiry.unit} are likely to "
        f"help: about {float(f'{needed:.2g}'):.0f} in all.{how}"
    )
