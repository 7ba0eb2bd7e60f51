"""What the two halves of a scheme exchange, and what a client half asks of an engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from torch import Tensor

from fedseal.models.weights import Weights


@dataclass(frozen=True)
class Broadcast:
    """What the server sends a client at the start of a round."""

    round: int
    weights: Weights
    is_last: bool = False
    """The final model, on which clients fit their heads and from which they upload nothing."""
    unregistered: tuple[int, ...] = ()
    """The numbers that have no key in the registry. Such a client refuses to train."""


@dataclass(frozen=True)
class Upload:
    """What a client sends back."""

    client: int
    round: int
    weights: Weights
    samples: float
    key_digest: str | None = None
    """Of the client's key, as the registry lists it, so that a lost key is noticed."""


@dataclass(frozen=True)
class Receipt:
    """What became of an upload. An accepted one has a reason if it was bounded."""

    client: int
    accepted: bool
    reason: str = ""
    match_rate: float | None = None


@dataclass(frozen=True)
class Phase:
    """Some epochs on one part of the model, perhaps with a term added to the loss."""

    part: Literal["head", "body", "all"]
    epochs: int
    penalty: Callable[[Weights], Tensor] | None = None


@dataclass(frozen=True)
class Plan:
    """Train these weights through these phases, on the client's data."""

    client: int
    round: int
    weights: Weights
    phases: tuple[Phase, ...]


class ClientHalf(Protocol):
    """What a scheme computes on a client, apart from the training itself."""

    def plan(self, broadcast: Broadcast) -> Plan: ...

    def upload(self, round: int, trained: Weights, samples: float) -> Upload: ...

    def last_plan(self, broadcast: Broadcast) -> Plan | None:
        """Training on the final model that is never uploaded; `keep` takes its result."""

    def keep(self, trained: Weights) -> None: ...

    def private_weights(self) -> Weights: ...

    def state(self) -> Any: ...

    def load_state(self, state: Any) -> None: ...
