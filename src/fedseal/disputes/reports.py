"""What an arbiter reads: a verdict as text, and a finding as a web page. Neither holds a secret."""

from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from fedseal.disputes.finding import Finding, Ruling
from fedseal.errors import FedsealError
from fedseal.registry.commitments import Commitment
from fedseal.registry.entries import printable
from fedseal.registry.keys import Key
from fedseal.statistics import CONCLUSIVE, THRESHOLD
from fedseal.storage import starts_with, write_atomically
from fedseal.verification.verdict import Verdict

_FINDING_OPENING = "<!doctype html>\n<!-- A finding of fedseal. -->"
_REPORT_OPENING = "VERIFICATION REPORT"


def require_free(path: Path) -> None:
    if path.exists() and not starts_with(path, _FINDING_OPENING):
        raise FedsealError(f"{path} exists and is not a finding. Choose another name with --out.")


def require_free_for_report(path: Path) -> None:
    if path.exists() and not starts_with(path, _REPORT_OPENING):
        raise FedsealError(f"{path} exists and is not a report. Choose another name.")


def write_finding(finding: Finding, path: Path, command: str) -> None:
    """The page of `judge`, for a reader who is no engineer. `command` repeats the check."""
    page = _render(
        "finding.html.jinja",
        finding=finding,
        facts=_facts_of_ruling,
        chance=chance_in_words,
        unchecked=list(_unchecked(finding)),
        command=command,
        checked=_when_checked(),
    )
    write_atomically(path, f"{_FINDING_OPENING}\n{page}\n")


def write_report(verdict: Verdict, key: Key, path: Path, command: str, is_published: bool) -> None:
    """The text of `verify --report`. `is_published` says that the registry's digest was given."""
    text = _render(
        "verdict.txt.jinja",
        verdict=verdict,
        lines=verdict.lines(),
        facts=_facts_of_verdict(verdict, key, is_published),
        outcomes=key.decisive_proof().outcomes,
        threshold=THRESHOLD,
        conclusive=CONCLUSIVE,
        command=command,
    )
    write_atomically(path, f"{_REPORT_OPENING}\n\n{text}\n")


def _render(template: str, **values: object) -> str:
    templates = Environment(
        loader=PackageLoader("fedseal", "disputes"),
        autoescape=select_autoescape(["html.jinja"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(str(value)),
    )
    return templates.get_template(template).render(values)


def _when_checked() -> str:
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC, by fedseal {version('fedseal')}"


def chance_in_words(p_value: float) -> str:
    """A p-value in words, rounded against the claimant."""
    mantissa, exponent = f"{p_value:.15e}".split("e")
    zeros = -int(exponent) - (float(mantissa) > 1)
    if zeros < 1:
        return "more than 1 in 10"
    return "at most 1 in " + (f"{10**zeros:,}" if zeros <= 9 else f"a 1 followed by {zeros} zeros")


def _facts_of_verdict(verdict: Verdict, key: Key, is_published: bool) -> dict[str, str]:
    commitment = Commitment.to(key)
    source = "as it was published" if is_published else "computed from the file; it dates nothing"
    registry = verdict.registry_digest and f"{verdict.registry_digest} ({source})"
    facts = {
        "Suspect": verdict.suspect,
        "Suspect's SHA-256": verdict.suspect_sha256 or "none: it was queried, not held",
        "Reference's SHA-256": verdict.reference_sha256,
        "Public model's SHA-256": verdict.base_sha256,
        "Claimant": f"{verdict.owner}, under the scheme {key.scheme}",
        "Key's digest": verdict.key_digest,
        "Claimant's public key": commitment.public_key.hex(),
        "Commitment's signature": commitment.signature.hex(),
        "Server's public key": key.federation.hex(),
        "Registry's digest": registry or "no registry was given",
        "Checked": _when_checked(),
    }
    return {name: value for name, value in facts.items() if value}


def _facts_of_ruling(ruling: Ruling) -> dict[str, str]:
    claim, registry = ruling.claim, ruling.claim.registry
    facts = {
        "SHA-256 of the claim": ruling.sha256,
        "Claimant's public key": claim.claimant.hex(),
        "Suspect, as the claimant names it": claim.suspect,
        "Its SHA-256, as the claimant states it": claim.suspect_sha256,
        "Made, by the claimant's own clock": claim.made,
        "Architecture, as the claimant names it": claim.model,
        "Registry's digest": registry.digest if registry else "the claim holds no registry",
    }
    if registry:
        start = registry.starting_model
        facts |= {
            "Server's public key": registry.federation.hex(),
            "Server, as the registry names it": registry.members.names.get(None),
            "Starting model, as the registry names it": start.name if start else None,
            "Hash of its tensors": start.sha256 if start else None,
            "Digest that the timestamp covers": ruling.dated.digest if ruling.dated else None,
        }
    return {name: value for name, value in facts.items() if value}


def _unchecked(finding: Finding) -> Iterator[str]:
    yield "Where the suspect came from, who holds it, and when it was made."
    yield (
        "Who the claimants are. Names are those that a registry's own server wrote into it, so "
        "ask each party to confirm its public key."
    )
    if finding.base is None:
        yield (
            "Whether a public model shows the same marks. A claimant who published a marked "
            "model would find its mark in every model that anybody trained from it."
        )
    if any(ruling.dated for ruling in finding.rulings):
        yield "Whether a timestamp authority's certificate has since been revoked."
        yield (
            "When a mark was put in. A timestamp dates a key, and an old key can be used to mark "
            "a stolen model. Between rivals, ask each for a model that has its mark alone."
        )
    yield "Any right in the model: a mark shows where weights came from, and not who may use them."
