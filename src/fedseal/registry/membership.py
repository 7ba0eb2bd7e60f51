"""Who belongs to a federation, as its registry tells it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedseal.errors import FedsealError
from fedseal.registry.commitments import Commitment
from fedseal.registry.entries import Entry, Fingerprinted, Institution, Joined, Left, Replaced
from fedseal.wording import party_name


@dataclass(frozen=True)
class Standing:
    """Where a registry holds a commitment."""

    commitment: Commitment
    position: int
    """The first of the registry's digests that covers it: 0 for a founder."""


class Membership:
    """The founders with each entry applied in turn. The server is the party None.

    A position counts entries: 0 is the founding, and 1 is the first entry.
    """

    def __init__(
        self,
        founders: Sequence[Commitment],
        institutions: Sequence[Institution] | None = None,
        entries: Sequence[Entry] | None = None,
    ) -> None:
        self.current: dict[int | None, Commitment] = {}
        """Each party's latest commitment, also of those who have left."""
        self.history: dict[int | None, list[Standing]] = {}
        """Each party's commitments, with their positions."""
        self.names = {institution.client: institution.name for institution in institutions or ()}
        self.keepers: dict[bytes, int] = {}
        """The position of each keeper of fingerprints, by its public key."""
        self.fingerprint_hashes: dict[tuple[bytes, bytes], int] = {}
        """The position of each hash that a keeper registered."""
        self._left: set[int | None] = set()
        for commitment in founders:
            if commitment.client in self.current:
                raise FedsealError(
                    f"The commitment of {party_name(commitment.client)} is repeated. Each client "
                    "must commit once, to this server's invitation."
                )
            self._commit(commitment, 0)
        for position, entry in enumerate(entries or (), 1):
            self._apply(entry, position)

    @cached_property
    def everyone(self) -> list[int]:
        """The clients who take part, or once did."""
        return sorted(client for client in self.current if client is not None)

    @property
    def clients(self) -> list[int]:
        """Those who take part now."""
        return [client for client in self.everyone if client not in self._left]

    def has_left(self, client: int | None) -> bool:
        return client in self._left

    def is_current(self, commitment: Commitment) -> bool:
        """Whether this is the key with which a client takes part now."""
        held = self.current.get(commitment.client)
        return held is not None and held.is_same_key(commitment) and not self.has_left(held.client)

    def require_known(self, client: int | None) -> None:
        if client is None or client not in self.current:
            raise FedsealError(f"The registry has no client {client}.")

    def _commit(self, commitment: Commitment, position: int) -> None:
        self.current[commitment.client] = commitment
        self.history.setdefault(commitment.client, []).append(Standing(commitment, position))

    def _apply(self, entry: Entry, position: int) -> None:
        match entry:
            case Joined(commitment=commitment):
                self._join(commitment.client, entry.institution)
                self._commit(commitment, position)
            case Replaced(commitment=commitment):
                self.require_known(commitment.client)
                if self.has_left(commitment.client):
                    raise FedsealError(f"Client {commitment.client} has left. Let it join again.")
                self._commit(commitment, position)
            case Left(client=client):
                self.require_known(client)
                self._left.add(client)
            case Fingerprinted(keeper=keeper):
                self.keepers.setdefault(keeper, position)
                for digest in entry.hashes or ():
                    self.fingerprint_hashes.setdefault((keeper, digest), position)

    def _join(self, client: int | None, institution: str | None) -> None:
        if client in self.current and client not in self._left:
            raise FedsealError(
                f"The registry already holds another key of {party_name(client)}. A newcomer "
                "needs a number of its own, and a lost key must be replaced."
            )
        # Otherwise a later entry could put another name on keys that were dated earlier.
        if client in self.current and institution not in (None, self.names.get(client)):
            raise FedsealError(
                f"Client {client} was registered under another name, or none. Give {institution} "
                "a number of its own."
            )
        self._left.discard(client)
        if institution:
            self.names[client] = institution
