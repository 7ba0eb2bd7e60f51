"""The report for an arbiter: what was checked, what was found, and how to check it again."""

import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version

from fedseal.registry.keys import Key
from fedseal.registry.registry import Commitment
from fedseal.statistics import CONCLUSIVE, THRESHOLD
from fedseal.verification.verdict import Verdict

TITLE = "VERIFICATION REPORT"


def arbiter_report(verdict: Verdict, key: Key, command: Sequence[str], is_published: bool) -> str:
    commitment = Commitment.to(key)
    classes = key.decisive_proof().outcomes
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
        "Checked": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC, by fedseal {version('fedseal')}",
    }
    listed = "\n".join(f"{name + ':':<24}{value}" for name, value in facts.items() if value)
    return f"""{TITLE}

{verdict}

WHAT WAS CHECKED

{listed}

WHAT THE P-VALUE MEANS

The key fixes {verdict.trials} independent answers. A model made without the key gives each with
a chance of 1 in {classes}. The p-value is the exact binomial chance of {verdict.matches} or more,
multiplied by the number of readings tried ({verdict.tries}).
A claim is upheld at {THRESHOLD:g} or less.

A claimant can try keys until one fits the suspect, or a public model that it was trained from.
That takes about 1/p tries, so a verdict is conclusive only at {CONCLUSIVE:g} or less, and only if
the suspect was not first fitted to a reference. For the key's age, compare the registry's digest
with the one that was published before training.

HOW TO REPEAT THE CHECK

This report holds nothing of the key but hashes. Whoever has the key can run

    {shlex.join(command)}

An arbiter needs less: the claimant runs `fedseal claim`, and the arbiter `fedseal judge`.
"""
