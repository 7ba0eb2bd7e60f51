"""A verdict as text for an arbiter, and the rendering that it shares with the finding."""

from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from markupsafe import Markup

from fedseal.errors import FedsealError
from fedseal.registry.commitments import Commitment
from fedseal.registry.entries import printable
from fedseal.registry.keys import Key
from fedseal.statistics import CONCLUSIVE, THRESHOLD
from fedseal.storage import starts_with, write_atomically
from fedseal.verification.verdict import Verdict

_REPORT_OPENING = "VERIFICATION REPORT"


def require_free_for_report(path: Path) -> None:
    if path.exists() and not starts_with(path, _REPORT_OPENING):
        raise FedsealError(f"{path} exists and is not a report. Choose another name.")


def write_report(verdict: Verdict, key: Key, path: Path, command: str, is_published: bool) -> None:
    """The text of `verify --report`. `is_published` says that the registry's digest was given."""
    text = render(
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


def render(template: str, **values: object) -> str:
    templates = Environment(
        loader=PackageLoader("fedseal", "disputes"),
        autoescape=select_autoescape(["html.jinja"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=_shown,
    )
    return templates.get_template(template).render(values)


def _shown(value: object) -> str:
    """What a macro returns is markup, in which each value has been made printable already."""
    return value if isinstance(value, Markup) else printable(str(value))


def when_checked() -> str:
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC, by fedseal {version('fedseal')}"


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
        "Checked": when_checked(),
    }
    return {name: value for name, value in facts.items() if value}
