"""What a claim rests on, and what testing it gives."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from fedseal.disputes.subject import Subject
from fedseal.records import Record
from fedseal.registry.registry import Registry

Models = Mapping[str, Mapping[str, Tensor]]
"""The models that are attached to a claim, by their hashes."""
SHA256 = "^[0-9a-f]{64}$"


@dataclass(frozen=True)
class Case:
    """Everything against which a claim's grounds are tested."""

    subject: Subject
    claimant: bytes
    """The public key that signed the claim."""
    models: Models
    registry: Registry | None = None
    published: int | None = None
    """The position of the registry's digest that the arbiter knows from elsewhere."""
    architecture: str | None = None
    """As the claimant names it."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result of testing a claim's grounds, with no regard to its date."""

    verified: bool | None
    """None if it could not be checked."""
    conclusive: bool = False
    p_value: float | None = None
    headline: str
    details: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What limits the result."""
    position: int | None = None
    """The registry's entry that holds the claimant's commitment."""
    also_registered: tuple[tuple[str, int], ...] = ()
    """What else of the claim the registry holds, and in which entry."""
    recipients: tuple[str, ...] = ()


class Grounds(Record):
    """The evidence in a claim. Each kind of claim is a subclass."""

    @abstractmethod
    def party(self, registry: Registry | None) -> str:
        """Who makes the claim."""

    @abstractmethod
    def assertion(self) -> str:
        """What is claimed, as a sentence."""

    @abstractmethod
    def reveals(self) -> list[str]:
        """What the claim's reader learns."""

    @abstractmethod
    def attached(self) -> set[str]:
        """The hashes of the models that the test needs."""

    @abstractmethod
    def federation(self, registry: Registry | None) -> bytes | None:
        """The public key of the server, where the claim names one."""

    @abstractmethod
    def test(self, case: Case) -> Outcome: ...
