"""`claim`: testing a claim, and writing it if it holds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedseal.default_device import ignores_default_device
from fedseal.disputes.claiming import claim_leak, claim_mark
from fedseal.disputes.claims import is_claim
from fedseal.disputes.parcel_verdict import reasons
from fedseal.disputes.particulars import Accused, Particulars
from fedseal.disputes.subject import Subject
from fedseal.errors import FedsealError, as_cannot_check
from fedseal.fingerprints.queries.opening import QueryOptions
from fedseal.registry.keys import load_key
from fedseal.registry.registry import load_registry
from fedseal.storage import File, as_list, as_path
from fedseal.suspects.building import Model
from fedseal.suspects.opening import Source


@dataclass(frozen=True)
class Filing:
    """What `claim` found and wrote. It is true if the claim holds."""

    file: Path | None
    """The claim, or None if it does not hold and nothing was written."""
    conclusive: bool
    """Whether no search for a key that fits could have produced the result."""
    p_value: float | None
    """The chance of the result if the claim were false."""
    recipients: tuple[str, ...]
    """Those whom a claim of a leak accuses."""
    reveals: tuple[str, ...]
    """What the claim's reader learns."""
    lines: tuple[str, ...]
    """The result in words."""
    recovered: tuple[str, ...] = ()
    """Those whose secret number, from a parcel, was recovered from the suspect."""
    readings: Mapping[str, str] = field(default_factory=dict)
    """For each accused who was sent a parcel, the bits that it can answer with `disclose`."""

    def __bool__(self) -> bool:
        return self.file is not None

    def __str__(self) -> str:
        return "\n".join(self.lines)


@ignores_default_device
def claim(
    suspect: Source,
    out: File,
    *,
    key: File | None = None,
    keys: File | None = None,
    registry: File | None = None,
    recipients: str | Iterable[str] = (),
    reference: Source | None = None,
    model: Model | None = None,
    base: Source | None = None,
    examples: Any = None,
    queries: int | None = None,
    served_model: str | None = None,
    no_uploads: bool = False,
    timeout: float = 30,
    reveal_secret: bool = False,
    case_reference: str | None = None,
    claimant_name: str | None = None,
    accused: Accused = None,
    found_at: str | None = None,
) -> Filing:
    """Writes a signed claim that an arbiter can check, if it holds.

    Args:
        suspect: The model in dispute, in any form that `verify` or `trace` takes.
        out: Where the claim goes. Only an earlier claim is replaced.
        key: Your key, to claim that the suspect carries its mark.
        keys: Your folder of fingerprints, to claim that the suspect came from a recipient's copy.
        registry: The registry that commits to the key or the keeper, and dates it.
        recipients: Accuse only these of the recipients that are traced.
        reference: Your own copy of the model, to undo a disguise of a key's mark.
        model: The architecture, for a suspect that must be run.
        base: The public model that training began from.
        examples: A few inputs, which give the queries their form.
        queries: The most inputs or prompts to send.
        served_model: Which of an OpenAI-compatible server's models to ask.
        no_uploads: Says that the last copies were never sent back to a server.
        timeout: The seconds to wait for each of an endpoint's answers.
        reveal_secret: Includes the key's signing secret, if a version 1 registry needs it.
        case_reference: The case's reference. It and the next three are shown as your statements.
        claimant_name: The claimant's legal name.
        accused: The accused's legal name. For a leak, a dictionary of them by recipient.
        found_at: Where and when the suspect was found.

    Returns:
        Whether the claim holds, its file, and what it reveals.

    Raises:
        CannotCheck: The suspect, the key or the registry cannot be read or tested.
        FedsealError: The options do not go together, or `out` holds something else.
    """
    file = as_path(out)
    stated = Particulars.of(case_reference, claimant_name, accused, found_at)
    chosen = as_list(recipients)
    if (key is None) == (keys is None):
        raise FedsealError("Give either --key FILE, for a mark, or --keys DIR, for fingerprints.")
    is_of_a_mark = key is not None
    if chosen if is_of_a_mark else (reference is not None or reveal_secret):
        raise FedsealError(
            "--recipient goes with --keys, and --reference and --reveal-secret with --key."
        )
    if file.exists() and not is_claim(file):
        raise FedsealError(f"{file} exists and is not a claim. Choose another name.")
    with as_cannot_check():
        own_key = None if key is None else load_key(key)
        record = None if registry is None else load_registry(registry)
        options = QueryOptions(model, base, examples, queries, None, served_model, timeout)
        subject = Subject(suspect, options)
        if own_key:
            draft = claim_mark(subject, own_key, record, reference, reveal_secret, stated)
        else:
            draft = claim_leak(subject, as_path(keys or ""), record, chosen, no_uploads, stated)
    outcome = draft.outcome
    opening = outcome.opening()
    if not outcome.verified:
        opening = [outcome.headline, *reasons(outcome.parcel_verdicts)]
    lines = [*opening, *outcome.details, *outcome.notes]
    if draft.claim is None:
        return Filing(None, False, outcome.p_value, (), (), tuple(lines))
    draft.claim.save(file, draft.models)
    reveals = tuple(draft.claim.grounds.reveals())
    lines += [f"Claim: {file}", "Give it to the arbiter alone. It reveals:"]
    lines += [f"  {revealed}" for revealed in reveals]
    if not (record and record.stamps):
        lines.append("It holds no timestamp: an arbiter cannot date it without a published digest.")
    return Filing(
        file,
        outcome.conclusive,
        outcome.p_value,
        outcome.recipients,
        reveals,
        tuple(lines),
        recovered=tuple(name for name, own in outcome.parcel_verdicts.items() if own.shows_bits),
        readings=draft.claim.grounds.readings(),
    )
