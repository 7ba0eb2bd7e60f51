"""`verify` and `trace`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fedseal.errors import CannotCheck, FedsealError
from fedseal.evidence.examination import Examination
from fedseal.evidence.keys import Key, load_key
from fedseal.evidence.registry import Registry, load_registry
from fedseal.evidence.statistics import THRESHOLD, corrected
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
def _never_a_verdict() -> Iterator[None]:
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
    with _never_a_verdict():
        own = load_key(key)
        record = _registry(registry, digest)
        examination = _examination(suspect, reference, model, timeout)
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


def _examination(
    suspect: Source, reference: Source | None, model: str | nn.Module | None, timeout: float
) -> Examination:
    own_copy = None if reference is None else open_suspect(reference)
    return Examination(open_suspect(suspect, timeout), own_copy, model)


@dataclass(frozen=True)
class Trace:
    clients: tuple[int, ...]
    """Those whose keys verify, after correcting for the number of keys."""
    p_values: tuple[float, ...]
    keys_tried: int
    unchecked: tuple[str, ...]
    """For each key that gave no answer, the cause."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def trace(
    suspect: Source,
    keys: File,
    *,
    reference: Source | None = None,
    model: str | nn.Module | None = None,
    timeout: float = 30,
) -> Trace:
    """Which of the clients' keys in a folder the suspect carries."""
    folder = Path(keys, "keys") if Path(keys, "keys").is_dir() else Path(keys)
    files = [f for f in sorted(folder.glob("[!.]*")) if f.suffix.lower() == ".key"]
    with _never_a_verdict():
        examination = _examination(suspect, reference, model, timeout)
    chances: dict[bytes, tuple[int, float]] = {}
    unchecked = []
    for file in files:
        try:
            key = load_key(file)
        except FedsealError as error:
            unchecked.append(str(error))
            continue
        try:
            if key.client is not None:
                chances[key.digest()] = key.client, examination.decisive(key)["p_value"]
        except FedsealError as error:
            if key.challenge:  # a failing endpoint must not be asked again for every key
                raise CannotCheck(str(error)) from None
            unchecked.append(f"{file.name}: {error}")
    each = sorted((client, corrected(p, len(chances))) for client, p in chances.values())
    named = [(client, p_value) for client, p_value in each if p_value <= THRESHOLD]
    if unchecked and not named:
        raise CannotCheck(f"{len(unchecked)} of {len(files)} keys gave no answer. {unchecked[0]}")
    if not chances:
        raise CannotCheck(f"{folder} is no folder with clients' .key files in it.")
    clients, p_values = zip(*named) if named else ((), ())
    return Trace(clients, p_values, len(chances), tuple(unchecked))
