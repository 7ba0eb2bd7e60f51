"""The report for an arbiter: what was checked, what was found, and how to check it again."""

import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version

from fedseal.evidence.keys import Key
from fedseal.evidence.registry import Commitment
from fedseal.evidence.statistics import THRESHOLD
from fedseal.evidence.verdict import Verdict

TITLE = "VERIFICATION REPORT"


def arbiter_report(verdict: Verdict, key: Key, command: Sequence[str]) -> str:
    commitment = Commitment.to(key)
    classes = key.decisive_proof().outcomes
    facts = {
        "Suspect": verdict.suspect,
        "Suspect's SHA-256": verdict.suspect_sha256 or "none: it was queried, not held",
        "Reference's SHA-256": verdict.reference_sha256,
        "Claimant": f"{key.owner}, under the scheme {key.scheme}",
        "Key's digest": verdict.key_digest,
        "Claimant's public key": commitment.public_key.hex(),
        "Commitment's signature": commitment.signature.hex(),
        "Server's public key": key.federation.hex(),
        "Registry's digest": verdict.registry_digest or "no registry was given",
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

That holds only for a key made before the suspect was seen. So compare the registry's digest with
the one that was published before training.

HOW TO REPEAT THE CHECK

Get the key from the claimant in confidence: this report holds nothing of it but hashes. Then run

    {shlex.join(command)}
"""
