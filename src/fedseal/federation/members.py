"""A client's answer to its invitation, and the error for one that gave none."""

from typing import NoReturn, Self

from fedseal.errors import FedsealError
from fedseal.records import Record
from fedseal.registry.registry import Commitment


def refuse_unregistered(client: int) -> NoReturn:
    raise FedsealError(
        f"Client {client} is not in the registry, so its training would prove nothing. Pass its "
        "commitment to the server's register(), and then ask for a new broadcast."
    )


class Acceptance(Record):
    """A client's answer to its invitation."""

    client: int
    commitment: Commitment | None = None
    needs_frozen: bool = False

    @classmethod
    def read(cls, content: bytes) -> Self:
        """The first release's clients sent a bare commitment, and were sent frozen tensors."""
        try:
            return cls.from_bytes(content)
        except FedsealError:
            bare = Commitment.from_bytes(content)
            return cls(client=bare.client or 0, commitment=bare, needs_frozen=True)
