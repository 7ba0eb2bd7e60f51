"""From the counts of a key's marks to a verdict."""

from collections.abc import Sequence

from fedseal.errors import CannotCheck
from fedseal.models.build import BUILT_IN
from fedseal.registry.registration import Registration
from fedseal.statistics import CONCLUSIVE, THRESHOLD, doubt
from fedseal.verification.examination import Examination
from fedseal.verification.verdict import Verdict
from fedseal.watermarks.count import Count
from fedseal.watermarks.evidence import Evidence
from fedseal.watermarks.proofs import CommonMarkProof, SliceProof
from fedseal.watermarks.queries import DetectionRates, ask_environment

_RESEARCH = "This is a research key, derived from a seed. Anyone can make it, so it proves nothing."
_ANYONES_KEY = "anyone can derive a research key"
_ALIGNED = (
    "Units were matched to the reference first. Whoever shapes a reference can make a related "
    "model fit, so only what the suspect shows without it can be conclusive."
)
_BASE = (
    "The public model must be one that the claimant had no hand in. The suspect may be read as "
    "its difference from that model, so whoever shapes it can make a related model fit."
)
_MODEL = "The architecture must not come from the claimant, whose code could give the answers."


def examine(
    examination: Examination,
    key: Evidence,
    registration: Registration | None = None,
    clients: Sequence[int] = (),
) -> Verdict:
    """Tests each of the key's marks, and decides.

    `clients` are those of a registry, among whom some may have joined after the key was made.
    """
    count = _decisive_count(examination, key, clients)
    slice_count = _slice_count(examination, key)
    rates = _detection_rates(examination, key)

    verified = count.shows_mark and (registration is None or registration.committed)
    remarks = list(count.remarks)
    if slice_count:
        remarks.append(_slice_remark(slice_count, key.owner))
    if rates:
        remarks.append(str(rates))
    if registration:
        remarks += registration.remarks
    notes = []
    if key.research:
        notes.append(_RESEARCH)
    if count.aligned:
        notes.append(_ALIGNED)
    suspect, reference, base = examination.suspect, examination.reference, examination.base
    return Verdict(
        verified=verified,
        doubt=_doubt(count, key) if verified else None,
        count=count,
        slice=slice_count,
        rates=rates,
        registration=registration,
        scheme=key.scheme,
        client=key.client,
        key_digest="",  # it covers the signing secret, which a claim leaves out
        research_key=key.research,
        suspect=suspect.name,
        suspect_sha256=suspect.sha256,
        reference_sha256=reference.sha256 if reference else None,
        base=base.name if base else None,
        base_sha256=base.sha256 if base else None,
        remarks=tuple(remarks),
        notes=(*notes, *cautions(examination)),
    )


def cautions(examination: Examination) -> list[str]:
    """The inputs that the checker vouches for, because a claimant could cheat with them."""
    notes = []
    if examination.base is not None:
        notes.append(_BASE)
    if isinstance(examination.model, str) and examination.model not in BUILT_IN:
        notes.append(_MODEL)
    return notes


def _decisive_count(examination: Examination, key: Evidence, clients: Sequence[int]) -> Count:
    try:
        proof = key.decisive_proof()
        count = examination.count(proof)
    except CannotCheck as error:
        slice_count = _slice_count(examination, key)
        if slice_count and slice_count.shows_mark:
            held = f"Its body does hold the slice of {key.owner}."
            raise CannotCheck(f"{error} {held}") from error.__cause__
        raise
    if count.p_value > THRESHOLD:
        examination.suspect.require_no_doubt()
    if isinstance(proof, CommonMarkProof):
        return proof.with_late_joiners(count, examination.readings(proof.placement), clients)
    return count


def _slice_count(examination: Examination, key: Evidence) -> Count | None:
    if key.slice is None:
        return None
    try:
        count = examination.count(SliceProof(key.slice))
        if count.p_value > THRESHOLD:
            examination.suspect.require_no_doubt()
    except CannotCheck:  # a head can be stolen without its body
        return None
    return count


def _detection_rates(examination: Examination, key: Evidence) -> DetectionRates | None:
    """Of the reading in which the trigger adds most."""
    if key.challenge is None or key.trigger is None:
        return None
    asks = examination.asks(key.challenge)
    each = [ask_environment(ask, key.challenge, key.trigger, key.decoy) for ask in asks]
    return max(each, key=lambda rates: rates.wdr - rates.wdr_bare)


def _doubt(count: Count, key: Evidence) -> str | None:
    reason = doubt(count.p_value, count.unfitted_p_value)
    return _ANYONES_KEY if reason is None and key.research else reason


def _slice_remark(count: Count, owner: str) -> str:
    if not count.shows_mark:
        shows = "does not show"
    else:
        shows = "shows" if count.unfitted_p_value <= CONCLUSIVE else "indicates"
    remark = (
        f"Slice: {count.match_rate:.0%} of its bits match (p = {count.p_value:.2g}), which {shows} "
        f"that {owner} helped to train the body."
    )
    return f"{remark} The public model has those bits too." if count.shown_by_base else remark
