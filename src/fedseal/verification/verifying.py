"""`verify`: whether a suspect carries a key's mark."""

import os
from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from fedseal.errors import CannotCheck, as_cannot_check, refuse_key_text
from fedseal.models.build import BUILT_IN
from fedseal.registry.keys import Key, load_key
from fedseal.registry.registry import Registry, load_registry
from fedseal.statistics import THRESHOLD, doubt
from fedseal.suspects.opening import Source, open_suspect
from fedseal.verification.dating import AGE_UNPROVEN, Registration, position_of
from fedseal.verification.examination import Examination
from fedseal.verification.verdict import Verdict
from fedseal.watermarks.proofs import Evidence
from fedseal.watermarks.proofs.base import SupportingProof

File = str | os.PathLike[str]
_RESEARCH = "This is a research key, derived from a seed. Anyone can make it, so it proves nothing."
_ANYONES_KEY = "anyone can derive a research key"
_ALIGNED = (
    "Units were matched to the reference first. Whoever shapes a reference can make a related "
    "model fit, so only what the suspect shows without it can be conclusive."
)
_BASE = (
    "The public model must be one that the claimant had no hand in. A merged adapter is read as "
    "the difference from it, so whoever shapes it can make a related model fit."
)
_MODEL = "The architecture must not come from the claimant, whose code could give the answers."


def cautions(examination: Examination) -> tuple[str, ...]:
    """The inputs that the checker vouches for, because a claimant could cheat with them."""
    is_named = isinstance(examination.model, str) and examination.model not in BUILT_IN
    return (_BASE,) * (examination.base is not None) + (_MODEL,) * is_named


def verify(
    suspect: Source,
    key: File | Key,
    *,
    registry: File | Registry | None = None,
    digest: str | None = None,
    reference: Source | None = None,
    model: str | nn.Module | None = None,
    base: Source | None = None,
    timeout: float = 30,
) -> Verdict:
    """Whether a suspect carries a key's mark. Raises `CannotCheck` when there is no answer.

    The suspect is a weights file, an ONNX file, a URL, a module, a state dictionary or a function
    from images to labels or scores. `digest` is the registry's, as it was published. `reference`
    is the owner's own copy, with which to undo permuted and rescaled units. `model` is the
    architecture, for a weights file that must be queried. `base` is the public model that
    training began from: a key that it shows too is not verified.
    """
    with as_cannot_check():
        own = load_key(key)
        record = None if registry is None else load_registry(registry)
        published = None if digest is None else position_of(digest, record)
        examination = examine_suspect(suspect, reference, model, timeout, base)
        verdict = examine(examination, own, record.members.everyone if record else ())
    if record:
        verdict = Registration(record, record.standing_of(own), published).applied_to(verdict)
    notes = (AGE_UNPROVEN, *verdict.notes) if published is None else verdict.notes
    return replace(verdict, key_digest=own.digest().hex(), notes=notes)


def examine(examination: Examination, key: Evidence, clients: Sequence[int] = ()) -> Verdict:
    """The verdict of the suspect alone, which says nothing of the key's age.

    `clients` are those of a registry, among whom some may have joined after the key was made.
    """
    try:
        found = examination.decisive(key)
    except CannotCheck as error:
        beside = (proof for proof in key.proofs() if isinstance(proof, SupportingProof))
        shown = filter(None, (proof.found_without_verdict(examination) for proof in beside))
        raise CannotCheck(" ".join([str(error), *shown])) from error.__cause__
    if found["p_value"] > THRESHOLD:
        examination.suspect.require_no_doubt()
    members = key.decisive_proof().report_members(examination, clients)
    for more in (members, *examination.supporting(key)):
        listed = {name for name, value in more.items() if isinstance(value, tuple)}
        found |= more | {name: (*found.get(name, ()), *more[name]) for name in listed}
    verified = found["p_value"] <= THRESHOLD and not found.get("shown_by_base")
    why = doubt(found["p_value"], found["unfitted_p_value"]) if verified else None
    if verified and key.research:
        why = why or _ANYONES_KEY
    notes = {_RESEARCH: key.research, _ALIGNED: found["aligned"]}
    reference, base = examination.reference, examination.base
    return Verdict(
        verified=verified,
        conclusive=verified and why is None,
        doubt=why,
        scheme=key.scheme,
        client=key.client,
        suspect=examination.suspect.name,
        suspect_sha256=examination.suspect.sha256,
        reference_sha256=reference.sha256 if reference else None,
        base_sha256=base.sha256 if base else None,
        key_digest="",
        research_key=key.research,
        notes=(*(note for note, applies in notes.items() if applies), *cautions(examination)),
        **found,
    )


def examine_suspect(
    suspect: Source,
    reference: Source | None,
    model: str | nn.Module | None,
    timeout: float,
    base: Source | None = None,
) -> Examination:
    refuse_key_text(suspect, reference, model, base)
    own_copy, public = (None if s is None else open_suspect(s) for s in (reference, base))
    return Examination(open_suspect(suspect, timeout), own_copy, model, public)
