"""What the two halves of a scheme exchange, and the training that a client half asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NoReturn

from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.models.weights import Weights


@dataclass(frozen=True)
class Broadcast:
    """What the server sends a client at the start of a round."""

    round: int
    """How many rounds have been closed."""
    weights: Weights
    """The shared body, with the frozen tensors if a client lacks them."""
    is_last: bool = False
    """The final model, on which clients fit their heads and from which they upload nothing."""
    unregistered: tuple[int, ...] = ()
    """The numbers that have no key in the registry. Such a client refuses to train."""


def refuse_unregistered(client: int) -> NoReturn:
    raise FedsealError(
        f"Client {client} is not in the registry, so its training would prove nothing. Pass its "
        "commitment to the server's register(), and then ask for a new broadcast."
    )


@dataclass(frozen=True)
class Upload:
    """What a client sends back. A transport must carry every field."""

    client: int
    """The sender's number."""
    round: int
    """That of the broadcast which it trained from."""
    weights: Weights
    """The shared body after training."""
    samples: float
    """The size of the client's data if the server weights uploads by that, and otherwise 1."""
    key_digest: str | None = None
    """Of the client's key, as the registry lists it, so that a lost key is noticed."""


@dataclass(frozen=True)
class Receipt:
    """What became of an upload. An accepted one has a reason if it was bounded."""

    client: int
    """The sender's number."""
    accepted: bool
    """Whether the upload goes into the next model."""
    reason: str = ""
    """Why it was refused or bounded."""
    match_rate: float | None = None
    """Under RobWE, the share of its slice's bits that the upload holds."""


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
