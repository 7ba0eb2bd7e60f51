"""Drafting a claim: what an arbiter needs to repeat a check, and no more."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from fedseal.disputes.account import Account
from fedseal.disputes.attaching import attempts
from fedseal.disputes.claims import Claim, Version
from fedseal.disputes.grounds import Case, Models, Outcome
from fedseal.disputes.key_grounds import KeyGrounds, secret_to_reveal
from fedseal.disputes.leak_grounds import MAX_RECIPIENTS, LeakGrounds
from fedseal.disputes.parcel_grounds import provable_leak
from fedseal.disputes.particulars import Particulars
from fedseal.disputes.subject import Subject
from fedseal.errors import CannotCheck, FedsealError, nearest
from fedseal.fingerprints.folder import KeeperFolder, find_keeper
from fedseal.fingerprints.history import history_of
from fedseal.fingerprints.marking import model_hash, tensor_hashes
from fedseal.fingerprints.result import Trace
from fedseal.registry.keys import Key, public_key
from fedseal.registry.registry import Registry
from fedseal.suspects.hub.address import is_on_hub
from fedseal.suspects.opening import Source
from fedseal.verification.deciding import examine

_NONE_STATED = Particulars()


@dataclass(frozen=True)
class Draft:
    """A claim that has been tested as the arbiter will test it."""

    outcome: Outcome
    claim: Claim | None = None
    """Absent if the claim does not hold."""
    models: Models = field(default_factory=dict)


def claim_mark(
    subject: Subject,
    key: Key,
    registry: Registry | None,
    reference: Source | None = None,
    reveal_secret: bool = False,
    particulars: Particulars = _NONE_STATED,
) -> Draft:
    """The reference is attached only if the suspect shows too little without it."""
    particulars.require_fits(())
    secret_to_reveal(key, registry, reveal_secret)  # refuses before the suspect sees any query
    models: Models = {}
    examination = subject.examination(reference, None)
    if examination.reference:
        verdict = examine(examination, key)
        if verdict.verified and verdict.aligned and not verdict.conclusive:
            weights = dict(examination.reference.require_weights())
            models = {model_hash(tensor_hashes(weights)): weights}
    try:
        grounds = KeyGrounds.of(key, registry, next(iter(models), None), reveal_secret)
    except ValidationError as error:
        raise FedsealError(f"No claim can hold this key: {error.errors()[0]['msg']}.") from None
    case = Case(subject, public_key(key.secret), models, registry)
    return _draft(grounds, grounds.test(case), case, key.secret, particulars)


def claim_leak(
    subject: Subject,
    keys: Path,
    registry: Registry | None,
    accused: Sequence[str] = (),
    no_uploads: bool = False,
    particulars: Particulars = _NONE_STATED,
) -> Draft:
    """Against each recipient that the suspect is traced to, or only those of them in `accused`.

    It holds as little of the unmarked models as shows what the trace did.
    """
    if (folder := find_keeper(keys)) is None:
        raise CannotCheck(f"{keys} holds no fingerprints. For a key's mark, give --key FILE.")
    keeper = KeeperFolder(folder)
    for name in accused:
        if name not in keeper.recipients:
            raise FedsealError(f"No copy went to '{name}'. {nearest(name, keeper.recipients)}")
    particulars.require_fits(keeper.recipients)
    history = history_of(keeper, no_uploads)
    found = subject.trace(history, None)
    leaks = [leak for leak in found.leaks if not accused or leak.recipient in accused]
    if not leaks:
        whom = "those recipients" if accused else "any recipient"
        headline = f"NOT VERIFIED: {subject.suspect.name} is not traced to {whom}."
        return Draft(Outcome(verified=False, headline=headline, notes=found.notes))
    if len(leaks) > MAX_RECIPIENTS:
        raise FedsealError(f"A claim names up to {MAX_RECIPIENTS}. Choose them with --recipient.")
    chosen = [provable_leak(subject, keeper, history, leak, found.method) for leak in leaks]
    leaks, evidence = [leak for leak, _ in chosen], {leak.recipient: own for leak, own in chosen}
    for attempt in attempts(keeper, history.models, found, leaks):
        grounds = attempt.grounds.with_evidence(evidence)
        case = Case(subject, keeper.public_key, attempt.models, registry)
        outcome = _tested(grounds, case, found)
        is_enough = outcome.conclusive or outcome.awaits_disclosure
        is_weaker = all(leak.conclusive for leak in leaks) and not is_enough
        if len(outcome.recipients) == len(leaks) and not (grounds.has_excerpts and is_weaker):
            break
        if registry and keeper.public_key not in registry.members.keepers:
            break  # no more of the model could mend that
    account = Account.of(folder, found, grounds.accused())
    case = replace(case, models=attempt.stored)
    return _draft(grounds, outcome, case, keeper.secret, particulars, account)


def _tested(grounds: LeakGrounds, case: Case, found: Trace) -> Outcome:
    if found.method != "weights":
        # Asking again would double the queries, so the trace's own scores stand.
        return grounds.outcome(case, [found])
    try:
        return grounds.test(case)
    except CannotCheck as error:
        if not grounds.has_excerpts:
            raise
        return Outcome(verified=None, headline=str(error))  # a larger part may do


def _draft(
    grounds: KeyGrounds | LeakGrounds,
    outcome: Outcome,
    case: Case,
    secret: bytes,
    particulars: Particulars,
    account: Account | None = None,
) -> Draft:
    if not outcome.verified:
        return Draft(outcome)
    suspect, model = case.subject.suspect, case.subject.options.model
    is_local = suspect.sha256 and not is_on_hub(suspect.name)
    stated = particulars.only_about(grounds.accused())
    claim = Claim(
        version=_oldest_version(grounds, has_statements=bool(stated or account)),
        claimant=case.claimant,
        made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        # The folders of the claimant's machine are nobody's business.
        suspect=_writable(Path(suspect.name).name if is_local else suspect.name),
        suspect_sha256=suspect.sha256,
        model=_writable(Path(model).name) if isinstance(model, str) else None,
        grounds=grounds,
        registry=case.registry,
        particulars=stated,
        account=account,
    )
    return Draft(outcome, claim.signed(secret), case.models)


def _oldest_version(grounds: KeyGrounds | LeakGrounds, has_statements: bool) -> Version:
    """The oldest that can hold a claim, so that an arbiter need not upgrade without cause."""
    if isinstance(grounds, LeakGrounds):
        models = (*grounds.copies, *(grounds.history or ()))
        if any(marked.parcel or marked.inherited for marked in models):
            return 5
        if grounds.sample is not None:
            return 4
    return 3 if has_statements else 1


def _writable(name: str) -> str:
    return name.encode(errors="replace").decode()
