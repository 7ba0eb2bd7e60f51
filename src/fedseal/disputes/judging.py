"""`judge`: repeating each claim's check on the arbiter's own copy of the suspect."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cryptography import x509

from fedseal.default_device import ignores_default_device
from fedseal.disputes.answers import Answers
from fedseal.disputes.claims import Claim, load_claim
from fedseal.disputes.finding import Finding, Ruling
from fedseal.disputes.finding_page import require_free, write_finding
from fedseal.disputes.grounds import Case, Models, Outcome
from fedseal.disputes.particulars import Accused, Particulars
from fedseal.disputes.subject import Subject
from fedseal.errors import CannotCheck, FedsealError, as_cannot_check, first_line
from fedseal.fingerprints.queries.opening import QueryOptions
from fedseal.formats.stored_model import hash_of_files
from fedseal.parcels.documents import RecipientKeys
from fedseal.registry.entries import printable
from fedseal.registry.registration import position_of
from fedseal.registry.registry import Registry
from fedseal.registry.timestamps import Dates, load_certificates
from fedseal.storage import File, as_list, as_path, as_paths
from fedseal.suspects.building import Model
from fedseal.suspects.opening import Source
from fedseal.wording import command_line


@ignores_default_device
def judge(
    claims: File | Iterable[File],
    suspect: Source,
    *,
    out: File | None = None,
    base: Source | None = None,
    model: Model | None = None,
    certificates: File | Iterable[File] = (),
    digests: str | Iterable[str] = (),
    recipient_keys: RecipientKeys = None,
    disclosures: File | Iterable[File] = (),
    refused: str | Iterable[str] = (),
    examples: Any = None,
    queries: int | None = None,
    served_model: str | None = None,
    timeout: float = 30,
    case_reference: str | None = None,
    claimant_name: str | None = None,
    accused: Accused = None,
    found_at: str | None = None,
    arbiter: str | None = None,
) -> Finding:
    """Repeats the check of each claim on your own copy of the suspect.

    Args:
        claims: The file of one claim, or those of rivals.
        suspect: The model in dispute, in any form that `verify` or `trace` takes.
        out: Where to write the finding as an HTML page. Only an earlier finding is replaced.
        base: The public model, from its publisher. A claim that it shows too fails.
        model: The architecture, for a suspect that must be run.
        certificates: Root certificates of the timestamp authorities that you trust, as PEM.
        digests: Registries' digests that you know to have been published.
        recipient_keys: For a claim about a parcel, each accused's public key in hexadecimal. Take
            it from a contract or from the accused, and never from the claimant.
        disclosures: The files with which the accused answered such a claim.
        refused: Those who were asked for a disclosure and gave none.
        examples: A few inputs, which give the queries their form.
        queries: The most inputs or prompts to send.
        served_model: Which of an OpenAI-compatible server's models to ask.
        timeout: The seconds to wait for each of an endpoint's answers.
        case_reference: The case's reference. It and the next three are shown as your statements.
        claimant_name: The claimant's legal name.
        accused: The accused's legal name. For a leak, a dictionary of them by recipient.
        found_at: Where and when the suspect was found.
        arbiter: Your own name, which goes above the place to sign.

    Returns:
        A ruling on each claim, and which was dated first. It is true if a claim holds.

    Raises:
        CannotCheck: A file is refused, or no claim holds and one gave no answer.
        FedsealError: No claim was given, or `out` holds something else.
    """
    claims, certificates = as_paths(claims), as_paths(certificates)
    digests = as_list(digests)
    disclosures = as_paths(disclosures)
    stated = Particulars.of(case_reference, claimant_name, accused, found_at, arbiter)
    if not claims:
        raise FedsealError("Give at least one claim.")
    if out is not None:
        require_free(as_path(out))
    with as_cannot_check():
        trusted = load_certificates(certificates)
        loaded = {file: load_claim(file) for file in claims}
        stated.require_fits({name for c, _ in loaded.values() for name in c.grounds.accused()})
        published = _published([claim.registry for claim, _ in loaded.values()], digests)
        asked = {q: r for c, _ in loaded.values() for q, r in c.grounds.questions().items()}
        answers = Answers.of(recipient_keys, disclosures, refused, asked)
        options = QueryOptions(model, base, examples, queries, None, served_model, timeout)
        subject = Subject(suspect, options)
        rulings = tuple(
            _rule(file, claim, _test(claim, models, subject, known, answers), trusted, known)
            for (file, (claim, models)), known in zip(loaded.items(), published)
        )
        finding = Finding(subject.suspect, subject.base, rulings, stated)
    unanswered = [ruling for ruling in rulings if ruling.outcome.verified is None]
    if unanswered and not finding.verified:
        raise CannotCheck(printable(unanswered[0].outcome.details[0]))
    if out is not None:
        given: dict[str, Sequence[object]] = {
            "suspect": [finding.suspect.name],
            "base": [subject.options.base],
            "model": [model],
            "certificates": certificates,
            "digest": digests,
            "recipient-key": [
                f"{n}={k.hex()}" for n, own in answers.keys.items() for k in sorted(own)
            ],
            "disclosure": disclosures,
            "refused": sorted(answers.refused),
            "examples": [examples],
            "queries": [queries],
            "served-model": [served_model],
        }
        write_finding(finding, as_path(out), _command(claims, given))
    return finding


def _command(claims: list[Path], options: Mapping[str, Sequence[object]]) -> str:
    """The command that repeats a hearing. A Python object is shown as a placeholder."""
    words = []
    for name, values in options.items():
        for value in values:
            if value is not None:
                is_text = isinstance(value, str | int | os.PathLike)
                words += [f"--{name}", str(value) if is_text else name.upper()]
    return command_line("judge", *claims, *words)


def _published(registries: list[Registry | None], digests: Sequence[str]) -> list[int | None]:
    """For each claim, the latest of its registry's digests that the arbiter gave."""
    found: list[list[int]] = [[] for _ in registries]
    for digest in digests:
        known = sum(map(len, found))
        for positions, registry in zip(found, registries):
            try:
                positions.append(position_of(digest, registry))
            except CannotCheck:
                continue
        if sum(map(len, found)) == known:
            raise CannotCheck("A digest that was given belongs to the registry of no claim.")
    return [max(positions, default=None) for positions in found]


def _test(
    claim: Claim, models: Models, subject: Subject, published: int | None, answers: Answers
) -> Outcome:
    case = Case(subject, claim.claimant, models, claim.registry, published, claim.model, answers)
    try:
        return claim.grounds.test(case)
    except FedsealError as error:
        cause = str(error)
    except Exception as error:  # one party's crafted claim must not stop the hearing of another's
        cause = f"The claim cannot be tested ({first_line(error)})."
    if claim.model and not (subject.options.model or subject.model(claim.model)):
        cause += f" The claimant used the model “{claim.model}”."
    return Outcome(
        verified=None,
        headline="COULD NOT CHECK this claim.",
        details=(cause,),
        rests_on_keeper=bool(claim.grounds.accused()),
    )


def _rule(
    file: Path,
    claim: Claim,
    outcome: Outcome,
    trusted: Sequence[x509.Certificate],
    published: int | None,
) -> Ruling:
    ruling = Ruling(file, hash_of_files([file]), claim, outcome, published)
    if claim.registry is None or outcome.position is None:
        return ruling
    dates = Dates(claim.registry, trusted)
    others = ((part, dates.of(position)) for part, position in outcome.also_registered)
    return replace(
        ruling,
        dated=dates.of(outcome.position),
        also_dated=tuple((part, found) for part, found in others if found),
        stamp_problems=tuple(dict.fromkeys(dates.problems)),
    )
