"""RobWE for a hand-written server."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from fedseal.federation.members import Acceptance
from fedseal.federation.messages import Broadcast, Receipt, Upload
from fedseal.fingerprints.issuing import Fingerprinter
from fedseal.loops.server import GivenNames, open_server
from fedseal.models.calls import Inputs
from fedseal.schemes.robwe.scheme import RobWE


class RobWEServer:
    """Invites clients, checks their slices and averages their bodies.

    `example` is a batch of inputs. `folder` gets the server's key, the registry and a checkpoint
    a round, from which `resume` goes on. A key already there is used again. `names` are the
    institutions, for the registry: a list, or a dict by client number and "server". With
    `fingerprints`, each client is sent a copy of its own, and a resumed server needs the same
    keeper. `aggregation` is that table of an experiment file, and `settings` are those of [robwe]
    and [screening].
    """

    def __init__(
        self,
        model: nn.Module,
        example: Inputs,
        *,
        clients: int,
        folder: str | os.PathLike[str],
        head: Sequence[str] | None = None,
        resume: bool = False,
        preset: str = "default",
        names: GivenNames = None,
        fingerprints: Fingerprinter | None = None,
        aggregation: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self._server = open_server(
            RobWE(),
            model,
            example,
            clients=clients,
            folder=folder,
            head=head,
            resume=resume,
            names=names,
            aggregation=aggregation,
            preset=preset,
            settings=settings,
        )
        if fingerprints:
            self._server.use_fingerprints(fingerprints)

    @property
    def round(self) -> int:
        """How many rounds have been closed."""
        return self._server.round

    @property
    def flagged(self) -> list[int]:
        """The clients caught tampering."""
        return sorted(self._server.half.flagged)

    def invite(self, client: int, *, replace: bool = False) -> bytes:
        """Holds the client's slice, so send it to that client alone. Clients count from 0.

        With `replace`, a client that has lost its key may make and register a new one.
        """
        return self._server.invite(client, replace).to_bytes()

    def register(self, commitments: Iterable[bytes]) -> str:
        """Put the clients' commitments in registry.json, and return the digest to publish.

        Call it again for a client that joins late or replaces its key.
        """
        return self._server.register(map(Acceptance.read, commitments)) or ""

    def add_client(self, name: str | None = None) -> int:
        """Make a place beyond `clients`, and return the number to invite."""
        return self._server.add_client(name)

    def remove(self, client: int) -> str:
        """Record that a client has left, and return the digest to publish. Its key stays good."""
        self._server.remove(client)
        return self._server.digest or ""

    def broadcast(self, *, last: bool = False, to: int | None = None) -> Broadcast:
        """The body, for the round's clients; or with `last`, the final one, for all of them.

        With fingerprints, ask for each client's in turn, by `to`.
        """
        return self._server.broadcast(to, last=last)

    def receive(self, upload: Upload) -> None:
        self._server.receive(upload)

    def close_round(self) -> list[Receipt]:
        """Average the good uploads. Each receipt has `client`, `accepted` and `reason`."""
        return self._server.close_round()
