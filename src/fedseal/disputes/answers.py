"""What an arbiter has from others than the claimant: recipients' keys, disclosures, refusals."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fedseal.errors import FedsealError, nearest
from fedseal.fingerprints.recipients import recipient_name
from fedseal.parcels.disclosing import is_genuine
from fedseal.parcels.documents import (
    Disclosure,
    RecipientKeys,
    SignedRequest,
    keys_by_name,
    read_document,
)
from fedseal.storage import File, as_list, as_paths

Question = tuple[bytes, str]
"""The hash of a request, and the readings that a claim states for it."""


@dataclass(frozen=True)
class Answers:
    """Each disclosure in it has been checked against its request."""

    keys: Mapping[str, frozenset[bytes]] = field(default_factory=dict)
    disclosures: Mapping[Question, Disclosure] = field(default_factory=dict)
    refused: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls,
        keys: RecipientKeys,
        disclosures: File | Iterable[File],
        refused: str | Iterable[str],
        asked: Mapping[Question, SignedRequest],
    ) -> "Answers":
        """`asked` has the request behind each set of readings in the claims."""
        answered = {}
        for path in as_paths(disclosures):
            disclosure = read_document(Disclosure, path, "disclosure")
            question = disclosure.request, disclosure.readings
            if (request := asked.get(question)) is None:
                raise FedsealError(f"The disclosure {path} answers the readings of no claim given.")
            if request.fault() or not is_genuine(disclosure, request):
                raise FedsealError(
                    f"The disclosure {path} is altered or false: its proof does not match. Ask for "
                    "it again, or record a refusal with --refused."
                )
            answered[question] = disclosure
        names = frozenset(map(recipient_name, as_list(refused)))
        silent = {r.terms.recipient for question, r in asked.items() if question not in answered}
        if name := min(names - silent, default=None):
            raise FedsealError(
                f"'{name}' has no claim about a parcel left to answer, and so cannot have refused. "
                f"{nearest(name, silent)}"
            )
        return cls(keys_by_name(keys), answered, names)
