"""Tracing a suspect whose weights can be read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.fingerprints.decision import Score, count_tests, decide, with_conclusiveness
from fedseal.fingerprints.history import History, RecordedModel
from fedseal.fingerprints.leading import RANKS, LeadingPart
from fedseal.fingerprints.precision import precision_of
from fedseal.fingerprints.readings import Readings, readings_of
from fedseal.fingerprints.residuals import Sample
from fedseal.fingerprints.result import Trace
from fedseal.fingerprints.scoring import (
    Reading,
    marked_values,
    may_read_further,
    scores_of,
    screened_share,
    values_read,
)
from fedseal.fingerprints.unrecorded_mean import is_untrained, perhaps_senders
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.statistics import CONCLUSIVE
from fedseal.suspects.suspect import Suspect

_LEADING_BUDGET = 2e8
"""The values that are projected for the leading parts, beyond those of the last two rounds."""


def trace_weights(suspect: Suspect, history: History) -> Trace:
    readings = readings_of(suspect, history.models, history.sampling)
    found = _decided(suspect, readings, history)
    if not found.recipients and not found.undecided:
        suspect.require_no_doubt()
        if readings.gaps or not found.scores:
            raise CannotCheck(next(iter(readings.gaps), "The suspect has no fingerprinted layer."))
    found = with_conclusiveness(found, history, _single_model_scores(suspect, history, found))
    notes, unchecked = [*suspect.changes, *found.notes], [*readings.gaps, *readings.limits]
    if readings.undone:
        notes.insert(0, f"A disguise was undone first: {', '.join(readings.undone)}.")
    unchecked += _sampled(history)
    return replace(found, notes=tuple(notes), unchecked=tuple(unchecked))


def weight_directions(
    suspect: Suspect, history: History
) -> Iterator[Iterator[tuple[str, int, Tensor]]]:
    """Each direction that the test sets against the noise on the history's one model.

    A direction comes in pieces: a tensor's name, a position in it, and the values from there on.
    """
    readings = readings_of(suspect, history.models, history.sampling)
    ids = [model.marking.id for model in history.models]

    def pieces(reading: Reading, part: LeadingPart | None) -> Iterator[tuple[str, int, Tensor]]:
        for residual in reading(Sample(ids, leading=part)):
            factors = precision_of(residual)
            if residual.amplitudes is not None:
                factors = factors * residual.amplitudes
            yield residual.tensor, residual.start, (factors * residual.values)[0].flatten()

    yield from (pieces(reading, None) for reading in readings.each)
    for part in (LeadingPart(rank, _origin(suspect, history)) for rank in RANKS):
        yield from (pieces(reading, part) for reading in readings.each)


def _sampled(history: History) -> list[str]:
    """Says how much of the weights was tested, unless all was."""
    read = sum(values_read(model, history.sampling) for model in history.issued)
    tested = read / sum(map(marked_values, history.issued))
    screened = tested * screened_share(history.issued, history.sampling)
    if screened == 1:
        return []
    how = f"Recipients were screened on a secret {_percent(screened)} of the weights"
    if screened < tested:
        how += f", and those who stood out were tested on {_percent(tested)}"
    return [f"{how}. A very faint fingerprint could be missed."]


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _decided(suspect: Suspect, readings: Readings, history: History) -> Trace:
    """Tests the whole of the weights, and then their leading parts unless that settles it."""
    scores = _scores(readings, history, history.issued, [None])
    tested = _latest_within_budget(history)
    ids = {model.marking.id for model in tested}
    tries = count_tests(history, scores) * (2 if may_read_further(history) else 1)
    tries += len(RANKS) * count_tests(history, [s for s in scores if s.model_id in ids])
    found = decide(history, scores, "weights", tries, _senders(suspect, history, scores))
    if found.undecided or (found and min(leak.p_value for leak in found.leaks) <= CONCLUSIVE):
        return _with_places(found, readings, scores)
    origin = _origin(suspect, history)
    leading = _scores(readings, history, tested, [LeadingPart(rank, origin) for rank in RANKS])
    scores += [replace(score, form=len(readings.each) + score.form) for score in leading]
    found = decide(history, scores, "weights", tries, _senders(suspect, history, scores))
    return _with_places(found, readings, scores)


def _with_places(found: Trace, readings: Readings, scores: Sequence[Score]) -> Trace:
    """Says which of several files shows each recipient, so that two leaks are not read as one."""
    if len(set(readings.places)) < 2:
        return found
    notes = []
    for name in found.recipients:
        own = (score for score in scores if score.recipient == name)
        best = max(own, key=lambda score: score.unexplained)
        place = readings.places[best.form % len(readings.each)]
        notes.append(f"The fingerprint of “{name}” shows most in {place}.")
    return replace(found, notes=(*found.notes, *notes))


def _scores(
    readings: Readings,
    history: History,
    tested: Sequence[RecordedModel],
    parts: Sequence[LeadingPart | None],
) -> list[Score]:
    forms = [(reading, part) for part in parts for reading in readings.each]
    return [
        replace(score, form=form)
        for form, (reading, part) in enumerate(forms)
        for score in scores_of(reading, history, tested, part)
    ]


def _latest_within_budget(history: History) -> list[RecordedModel]:
    values = len(history.models) * values_read(history.issued[-1], history.sampling)
    return history.issued[-max(2, int(_LEADING_BUDGET / max(values, 1))) :]


def _origin(suspect: Suspect, history: History) -> LazyWeights:
    """The public base if it was given, and otherwise the first model of the federation."""
    base = _as_named_in(suspect.base, history.issued[-1]) if suspect.base else None
    return base or history.models[0].lazy


def _senders(suspect: Suspect, history: History, scores: Sequence[Score]) -> set[str]:
    senders, last = perhaps_senders(history, scores), history.models[-1]
    if last.restored and history.may_lack_last_mean:
        # A large member whose upload was left unrestored can be most of the missing aggregate.
        senders |= last.in_missing_model.intersection(last.secrets) - last.restored
    return set() if not senders or is_untrained(_as_named_in(suspect, last), last) else senders


def _as_named_in(suspect: Suspect, model: RecordedModel) -> LazyWeights:
    try:
        return suspect.copies(model.lazy, partial=True)[0]
    except CannotCheck:
        return LazyWeights({})


def _single_model_scores(suspect: Suspect, history: History, found: Trace) -> dict[str, float]:
    if len(history.models) == 1:
        return found.scores
    scores: dict[str, float] = {}
    for model in history.issued:
        names = [leak.recipient for leak in found.leaks if leak.model_id == model.marking.id]
        if names:
            single = history.only(replace(model, secrets={n: model.secrets[n] for n in names}))
            readings = readings_of(suspect, single.models, single.sampling)
            scores |= _decided(suspect, readings, single).scores
    return scores
