"""`claim`: writing what an arbiter needs to repeat a check, and no more."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from fedseal.disputes.claims import Claim, is_claim
from fedseal.disputes.grounds import Case, Models, Outcome
from fedseal.disputes.key_grounds import KeyGrounds
from fedseal.disputes.leak_grounds import MAX_RECIPIENTS, IssuedCopy, LeakGrounds
from fedseal.errors import CannotCheck, FedsealError, nearest
from fedseal.evidence.examination import Examination
from fedseal.evidence.keys import Key, public_key
from fedseal.evidence.registry import Registry
from fedseal.evidence.verification import examine
from fedseal.fingerprints.folder import KeeperFolder, find_keeper
from fedseal.fingerprints.marking import model_hash, tensor_hashes
from fedseal.fingerprints.tracing import trace


@dataclass(frozen=True)
class Draft:
    """A claim that has been tested as the arbiter will test it."""

    outcome: Outcome
    claim: Claim | None = None
    """Absent if the claim does not hold."""
    models: Models | None = None

    def save(self, path: Path) -> None:
        assert self.claim
        self.claim.save(path, self.models or {})


def require_free(path: Path) -> None:
    if path.exists() and not is_claim(path):
        raise FedsealError(f"{path} exists and is not a claim. Choose another name.")


def claim_mark(examination: Examination, key: Key, registry: Registry | None) -> Draft:
    """The reference is attached only if the suspect shows too little without it."""
    models: Models = {}
    if examination.reference:
        verdict = examine(examination, key)
        if verdict.verified and verdict.aligned and not verdict.conclusive:
            weights = dict(examination.reference.require_weights())
            models = {model_hash(tensor_hashes(weights)): weights}
    try:
        grounds = KeyGrounds.of(key, registry, next(iter(models), None))
    except ValidationError as error:
        raise FedsealError(f"No claim can hold this key: {error.errors()[0]['msg']}.") from None
    return _tested(grounds, models, key.secret, examination, registry)


def claim_leak(
    examination: Examination, keys: Path, registry: Registry | None, accused: Sequence[str] = ()
) -> Draft:
    """Against each recipient that the suspect is traced to, or only those of them in `accused`."""
    if (folder := find_keeper(keys)) is None:
        raise CannotCheck(f"{keys} holds no fingerprints. For a key's mark, give --key FILE.")
    kept = KeeperFolder(folder)
    for name in accused:
        if name not in kept.recipients:
            raise FedsealError(f"No copy went to '{name}'. {nearest(name, kept.recipients)}")
    found = trace(examination.suspect, folder, base=examination.base)
    leaks = [leak for leak in found.leaks if not accused or leak.recipient in accused]
    if not leaks:
        whom = "those recipients" if accused else "any recipient"
        headline = f"NOT VERIFIED: {examination.suspect.name} shows no fingerprint of {whom}."
        return Draft(Outcome(verified=False, headline=headline, notes=found.notes))
    if len(leaks) > MAX_RECIPIENTS:
        raise FedsealError(f"A claim names up to {MAX_RECIPIENTS}. Choose them with --recipient.")
    issued = (kept.models[model] for model in {leak.model_id for leak in leaks})
    models = {model.marking.sha256: model.weights() for model in issued}
    copies = tuple(IssuedCopy.of(kept, leak) for leak in leaks)
    grounds = LeakGrounds(copies=copies, tries=found.tries, research=kept.repeatable)
    return _tested(grounds, models, kept.secret, examination, registry)


def _tested(
    grounds: KeyGrounds | LeakGrounds,
    models: Models,
    secret: bytes,
    examination: Examination,
    registry: Registry | None,
) -> Draft:
    outcome = grounds.test(Case(examination, public_key(secret), models, registry))
    if not outcome.verified:
        return Draft(outcome)
    suspect, model = examination.suspect, examination.model
    claim = Claim(
        claimant=public_key(secret),
        made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        # The folders of the claimant's machine are nobody's business.
        suspect=_writable(Path(suspect.name).name if suspect.sha256 else suspect.name),
        suspect_sha256=suspect.sha256,
        model=_writable(Path(model).name) if isinstance(model, str) else None,
        grounds=grounds,
        registry=registry,
    )
    return Draft(outcome, claim.signed(secret), models)


def _writable(name: str) -> str:
    return name.encode(errors="replace").decode()
