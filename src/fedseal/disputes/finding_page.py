"""The finding as a page that a lawyer can print and file. It holds no secret."""

import re
from collections.abc import Iterator
from pathlib import Path

from fedseal.disputes.finding import Finding, Ruling
from fedseal.disputes.reports import render, when_checked
from fedseal.disputes.terms import terms_in
from fedseal.errors import FedsealError
from fedseal.storage import starts_with, write_atomically

_OPENING = "<!doctype html>\n<!-- A finding of fedseal. -->"
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
# Only where our sentences put a p-value, since a file's name may hold a learning rate.
_P_VALUE = re.compile(r"\b(p [=<] |needs |conclusive one |p-value above )(\d(?:\.\d+)?)e(-\d+)")
_NAMED_POWERS = {24: "a trillion trillion", 12: "a trillion"}
_MOST_ZEROS = 290


def require_free(path: Path) -> None:
    if path.exists() and not starts_with(path, _OPENING):
        raise FedsealError(f"{path} exists and is not a finding. Choose another name with --out.")


def write_finding(finding: Finding, path: Path, command: str) -> None:
    """`command` repeats the check."""
    page = render(
        "finding.html.jinja",
        finding=finding,
        statements=list(_statements(finding)),
        facts=_facts_of,
        chance=chance_in_words,
        powers=with_powers_of_ten,
        terms=terms_in(finding),
        unchecked=list(_unchecked(finding)),
        command=command,
        checked=when_checked(),
    )
    write_atomically(path, f"{_OPENING}\n{page}\n")


def chance_in_words(p_value: float) -> str:
    """A p-value in words, rounded against the claimant."""
    mantissa, exponent = f"{p_value:.15e}".split("e")
    zeros = min(-int(exponent) - (float(mantissa) > 1), _MOST_ZEROS) if p_value else _MOST_ZEROS
    if zeros < 1:
        return "more than 1 in 10"
    for power, name in _NAMED_POWERS.items():
        if zeros >= power:
            bound = "less than" if zeros > power else "at most"
            return f"{bound} 1 in {name} (at most 1 in {_power_of_ten(zeros)})"
    return f"at most 1 in {10**zeros:,}"


def with_powers_of_ten(line: str) -> str:
    """Writes a p-value such as 2e-06 as a reader outside computing knows it."""

    def spelled(found: re.Match[str]) -> str:
        factor = "" if found[2] == "1" else f"{found[2]}\xa0×\xa0"
        return f"{found[1]}{factor}{_power_of_ten(int(found[3]))}"

    return _P_VALUE.sub(spelled, line)


def _power_of_ten(exponent: int) -> str:
    # Raised characters survive copying from the page, where markup would turn 10²⁴ into 1024.
    return "10" + str(exponent).translate(_RAISED)


def _statements(finding: Finding) -> Iterator[tuple[str, str, str]]:
    """Each particular of the case, with whose statement it is."""
    for subject, text in finding.particulars.rows():
        yield subject, text, "the arbiter"
    for number, ruling in enumerate(finding.rulings, 1):
        source = "the claimant" if len(finding.rulings) == 1 else f"the claimant of claim {number}"
        for subject, text in ruling.particulars.rows():
            yield subject, text, source


def _facts_of(ruling: Ruling) -> dict[str, str]:
    claim, registry = ruling.claim, ruling.claim.registry
    facts = {
        "SHA-256 of the claim's file": ruling.sha256,
        "Public key that signed it": claim.claimant.hex(),
        "Suspect, as the claimant names it": claim.suspect,
        "Its SHA-256, as the claimant states it": claim.suspect_sha256,
        "Made, by the claimant's own clock": claim.made,
        "Architecture, as the claimant names it": claim.model,
    }
    if registry:
        start = registry.starting_model
        facts |= {
            "Hash of the registry": registry.digest,
            "Public key that signed the registry": registry.federation.hex(),
            "Server, as the registry names it": registry.members.names.get(None),
            "Starting model, as the registry names it": start.name if start else None,
            "Hash of its weights": start.sha256 if start else None,
            "Hash that the timestamp covers": ruling.dated.digest if ruling.dated else None,
        }
    return {name: value for name, value in facts.items() if value}


def _unchecked(finding: Finding) -> Iterator[str]:
    marks = [ruling for ruling in finding.rulings if not ruling.accused]
    yield "Where the suspect came from, who holds it, and when it was made."
    yield (
        "Who the parties are. A claim is signed with a key and not with a name, so ask a claimant "
        "to confirm its public key."
    )
    if any(ruling.outcome.recipients for ruling in finding.rulings):
        yield "Which person passed the copy on, and whether it was given away or stolen."
    if any(ruling.outcome.parcel_verdicts for ruling in finding.rulings):
        yield (
            "Whose key signed a request. A key that the arbiter gives is taken to be the "
            "accused's, so it must come from a contract or another source than the claimant."
        )
        yield (
            "How a copy from a parcel reached the keeper, and who published this file. A keeper "
            "who has once seen that copy can make it again."
        )
        yield "The parcel protocol itself. Nobody outside the fedseal project has reviewed it."
    if any(marks) and finding.base is None:
        yield (
            "Whether a public model shows the same mark. A claimant who published a marked "
            "model would find its mark in every model that anybody trained from it."
        )
    if any(ruling.dated for ruling in finding.rulings):
        yield "Whether a timestamp authority's certificate has since been revoked."
    if any(ruling.dated for ruling in marks):
        advice = " Ask each rival for a model that has its mark alone." if marks[1:] else ""
        yield (
            "When a mark was put in. A timestamp dates a key, and an old key can be used to mark "
            f"a stolen model.{advice}"
        )
    yield "Any right in the model. The test shows where it came from, and not who may use it."
