"""`verify`: whether a suspect carries a key's mark."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from fedseal.errors import CannotCheck, FedsealError
from fedseal.evidence.examination import Examination
from fedseal.evidence.keys import Key, load_key
from fedseal.evidence.registry import Registry, load_registry
from fedseal.evidence.statistics import THRESHOLD
from fedseal.evidence.suspects import Source, open_suspect
from fedseal.evidence.verdict import Verdict

File = str | os.PathLike[str]
_AGE_UNPROVEN = "The key's age is unproven: without the registry, it could have been made to fit."
_RESEARCH = "This is a research key, derived from a seed. Anyone can make it, so it proves nothing."
_ALIGNED = (
    "Units were matched to the reference first. That is evidence only if the reference is known "
    "to be older than the suspect."
)


@contextmanager
def never_a_verdict() -> Iterator[None]:
    """Whatever is wrong with the inputs, the caller has one exception to catch."""
    try:
        yield
    except CannotCheck:
        raise
    except FedsealError as error:
        raise CannotCheck(str(error)) from None


def verify(
    suspect: Source,
    key: File | Key,
    *,
    registry: File | Registry | None = None,
    digest: str | None = None,
    reference: Source | None = None,
    model: str | nn.Module | None = None,
    timeout: float = 30,
) -> Verdict:
    """Whether a suspect carries a key's mark. Raises `CannotCheck` when there is no answer.

    The suspect is a weights file, an ONNX file, a URL, a module, a state dictionary or a function
    from images to labels or scores. `digest` is the registry's, as it was published. `reference`
    is the owner's own copy, with which to undo permuted and rescaled units. `model` is the
    architecture, for a weights file that must be queried.
    """
    with never_a_verdict():
        own = load_key(key)
        record = _registry(registry, digest)
        examination = examine_suspect(suspect, reference, model, timeout)
        try:
            found = examination.decisive(own)
        except CannotCheck as error:
            share = examination.supporting(own) if own.slice else {}
            if share.get("slice_p_value", 1) <= THRESHOLD:
                raise CannotCheck(f"{error} Its body does hold the slice of {own.owner}.") from None
            raise
        found |= examination.supporting(own)
    committed = None if record is None else record.commitment_to(own) is not None
    notes = {_AGE_UNPROVEN: record is None, _RESEARCH: own.research, _ALIGNED: found.get("aligned")}
    return Verdict(
        verified=found["p_value"] <= THRESHOLD and committed is not False,
        scheme=own.scheme,
        client=own.client,
        suspect=examination.suspect.name,
        suspect_sha256=examination.suspect.sha256,
        reference_sha256=examination.reference.sha256 if examination.reference else None,
        key_digest=own.digest().hex(),
        research_key=own.research,
        committed=committed,
        registry_digest=record.digest if record else None,
        notes=tuple(note for note, applies in notes.items() if applies),
        **found,
    )


def _registry(source: File | Registry | None, digest: str | None) -> Registry | None:
    registry = None if source is None else load_registry(source)
    if digest is not None and (not registry or registry.digest != "".join(digest.lower().split())):
        raise CannotCheck("No registry with that digest was given. Use the one that was published.")
    return registry


def examine_suspect(
    suspect: Source, reference: Source | None, model: str | nn.Module | None, timeout: float
) -> Examination:
    own_copy = None if reference is None else open_suspect(reference)
    return Examination(open_suspect(suspect, timeout), own_copy, model)
