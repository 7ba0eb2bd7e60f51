"""The answer of a verification, and how it reads. It holds no secret."""

from dataclasses import dataclass
from typing import Any

from fedseal.registry.registration import Registration
from fedseal.statistics import CONCLUSIVE, THRESHOLD
from fedseal.watermarks.count import Count
from fedseal.watermarks.queries import DetectionRates
from fedseal.wording import party_name


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The answer of `verify`. In a condition it is true exactly when `verified` is.

    Attributes:
        verified: Whether the suspect carries the key's mark.
        doubt: Why a positive verdict is only an indication.
        count: The test on which the verdict rests.
        slice: The test of a RobWE client's slice, if the suspect's body could be read.
        rates: The detection rates of a Sanitizer client's trigger, if its key holds one.
        registration: The key's place in the registry, if one was given.
        scheme: The scheme under which the key was made.
        client: The number of the key's owner, or None for the server.
        key_digest: The SHA-256 of the key, as a registry commits to it.
        research_key: Whether the key was derived from a seed, so that it proves nothing.
        suspect: The suspect's name. That of a model on the Hub holds its commit.
        suspect_sha256: The hash of every file that was read, or None if there were none.
        reference_sha256: The same for the reference.
        base: The public model's name, if one was given.
        base_sha256: The hash of its files.
        remarks: What else was found, as sentences.
        notes: What limits the verdict, as sentences.
        wdr_own_trigger: The detection rate of the client's own trigger, if that was given.
    """

    verified: bool
    doubt: str | None
    count: Count
    slice: Count | None
    rates: DetectionRates | None
    registration: Registration | None
    scheme: str
    client: int | None
    key_digest: str
    research_key: bool
    suspect: str
    suspect_sha256: str | None
    reference_sha256: str | None
    base: str | None
    base_sha256: str | None
    remarks: tuple[str, ...]
    notes: tuple[str, ...]
    wdr_own_trigger: float | None = None

    def __bool__(self) -> bool:
        return self.verified

    @property
    def conclusive(self) -> bool:
        """Verified in a way that no claimant's search or choice of reference could produce."""
        return self.verified and self.doubt is None

    @property
    def p_value(self) -> float:
        """The chance that a model made without the key does as well, corrected for `tries`."""
        return self.count.p_value

    @property
    def matches(self) -> int:
        """How many of the mark's bits or labels the suspect gave as keyed."""
        return self.count.matches

    @property
    def trials(self) -> int:
        """How many bits or labels the key fixes."""
        return self.count.trials

    @property
    def match_rate(self) -> float:
        """The share of the trials that match."""
        return self.count.match_rate

    @property
    def tries(self) -> int:
        """How many readings of the suspect were tried."""
        return self.count.tries

    @property
    def aligned(self) -> bool:
        """Whether the best reading was aligned to the reference."""
        return self.count.aligned

    @property
    def contributors(self) -> tuple[int, ...] | None:
        """For a RobWE server's key, the clients whose slices the suspect holds."""
        return self.count.contributors

    @property
    def slice_match_rate(self) -> float | None:
        """The share of the slice's bits that match."""
        return self.slice.match_rate if self.slice else None

    @property
    def slice_p_value(self) -> float | None:
        """The slice's own p-value."""
        return self.slice.p_value if self.slice else None

    @property
    def wdr(self) -> float | None:
        """The Sanitizer paper's watermark detection rate."""
        return self.rates.wdr if self.rates else None

    @property
    def wdr_bare(self) -> float | None:
        """That rate without a trigger."""
        return self.rates.wdr_bare if self.rates else None

    @property
    def wdr_decoy(self) -> float | None:
        """That rate with another client's trigger."""
        return self.rates.wdr_decoy if self.rates else None

    @property
    def committed(self) -> bool | None:
        """Whether the registry holds the key. It is None if no registry was given."""
        return self.registration.committed if self.registration else None

    @property
    def registry_digest(self) -> str | None:
        """The digest that was given, or else the registry's latest."""
        return self.registration.registry_digest if self.registration else None

    @property
    def institution(self) -> str | None:
        """The owner's name in the registry."""
        return self.registration.institution if self.registration else None

    @property
    def owner(self) -> str:
        """The key's owner in words, with its name if the registry gives one."""
        party = party_name(self.client)
        return f"{party} ({self.institution})" if self.institution else party

    @property
    def headline(self) -> str:
        """The answer in one sentence."""
        mark = f"the {self.count.evidence} of {self.owner}"
        if self.conclusive:
            return f"VERIFIED: {self.suspect} carries {mark}."
        if self.verified:
            shows = f"{self.suspect} shows {mark}"
            return f"VERIFIED, as an indication only: {shows}, but {self.doubt}."
        if self.committed is False:
            return f"NOT VERIFIED: the key of {self.owner} is not committed in this registry."
        if self.count.shown_by_base and self.p_value <= THRESHOLD:
            chance = f"p = {self.count.base_p_value:.2g}"
            return f"NOT VERIFIED: the public model shows {mark} too ({chance})."
        return f"NOT VERIFIED: {self.suspect} does not show {mark}."

    def to_dict(self) -> dict[str, Any]:
        """The verdict as `fedseal verify --json` prints it.

        Returns:
            One flat dictionary of plain values. What does not apply to the key is None.
        """
        return {
            "verified": self.verified,
            "conclusive": self.conclusive,
            "doubt": self.doubt,
            "p_value": self.p_value,
            "evidence": self.count.evidence,
            "unit": self.count.unit,
            "matches": self.matches,
            "trials": self.trials,
            "match_rate": self.match_rate,
            "tries": self.tries,
            "scheme": self.scheme,
            "client": self.client,
            "suspect": self.suspect,
            "suspect_sha256": self.suspect_sha256,
            "key_digest": self.key_digest,
            "research_key": self.research_key,
            "committed": self.committed,
            "registry_digest": self.registry_digest,
            "institution": self.institution,
            "aligned": self.aligned,
            "unfitted_p_value": self.count.unfitted_p_value,
            "reference_sha256": self.reference_sha256,
            "base": self.base,
            "base_sha256": self.base_sha256,
            "base_p_value": self.count.base_p_value,
            "shown_by_base": self.count.shown_by_base,
            "slice_match_rate": self.slice_match_rate,
            "slice_p_value": self.slice_p_value,
            "contributors": self.contributors,
            "wdr": self.wdr,
            "wdr_bare": self.wdr_bare,
            "wdr_decoy": self.wdr_decoy,
            "wdr_own_trigger": self.wdr_own_trigger,
            "remarks": self.remarks,
            "notes": self.notes,
            "threshold": THRESHOLD,
            "conclusive_threshold": CONCLUSIVE,
        }

    def lines(self) -> list[str]:
        """The verdict in words.

        Returns:
            The headline, the count, the remarks and the notes, each as one line.
        """
        return [self.headline, str(self.count), *self.remarks, *self.notes]

    def __str__(self) -> str:
        return "\n".join(self.lines())
