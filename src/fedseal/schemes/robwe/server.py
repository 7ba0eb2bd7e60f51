"""RobWE for a hand-written server."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from fedseal.federation.exchange import Exchange, exchange_for
from fedseal.federation.invitation import Acceptance
from fedseal.federation.messages import Broadcast, Receipt, Upload
from fedseal.federation.opening import GivenNames, open_server
from fedseal.federation.screening import Screening
from fedseal.federation.signatures import takes_settings
from fedseal.fingerprints.issuing import Fingerprinter
from fedseal.models.calls import Inputs
from fedseal.schemes.robwe.scheme import RobWE
from fedseal.schemes.robwe.settings import RobWESettings


@takes_settings(RobWESettings, Screening)
class RobWEServer:
    """Invites clients, checks their slices and averages their bodies.

    Args:
        model: The model to start from, which is left as it is.
        example: A batch of inputs: a tensor, a tuple or a dict.
        clients: How many clients there are places for. They are numbered from 0.
        folder: Gets the server's key, the registry and a checkpoint after each round. A key that
            is already there is used again.
        head: The names of the private modules. By default it is a pretrained model's task head,
            or else the last layer that runs, with earlier ones until it holds a conclusive mark.
        resume: Whether to go on from the checkpoint in `folder`.
        preset: "default", or "paper" for the published steps in place of the defaults below.
        names: The institutions, for the registry: a list, or a dict by client number and "server".
        fingerprints: A keeper, with which each client is sent a copy of its own. A resumed server
            needs the same one.
        aggregation: The table [aggregation] of an experiment file, as a dict.
        **settings: Those of [robwe] and [screening].

    Raises:
        FedsealError: A setting is unknown or invalid, the model cannot carry the marks, or
            `folder` holds another federation, or training that would be lost without `resume`.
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
        return self._server.flagged

    def invite(self, client: int, *, replace: bool = False) -> bytes:
        """Make a client's invitation. It holds the client's slice, so send it to that one alone.

        Args:
            client: The client's number.
            replace: Whether a client that has lost its key may make and register a new one.

        Returns:
            The `invitation` for `RobWEClient`.

        Raises:
            FedsealError: There is no place with that number.
        """
        return self._server.invite(client, replace).to_bytes()

    def register(self, commitments: Iterable[bytes]) -> str:
        """Put clients' commitments in registry.json.

        Call it again for a client that joins late or replaces its key.

        Args:
            commitments: The `commitment` of each `RobWEClient`.

        Returns:
            The registry's digest, to publish.

        Raises:
            FedsealError: A commitment is damaged, repeated, made for another federation, or to
                another key than the registered one.
        """
        return self._server.register(map(Acceptance.from_bytes, commitments)) or ""

    def add_client(self, name: str | None = None) -> int:
        """Make a place beyond `clients`.

        Args:
            name: The client's institution, for the registry.

        Returns:
            The number to invite.

        Raises:
            FedsealError: The name is not one printable line, or the federation is full.
        """
        return self._server.add_client(name)

    def remove(self, client: int) -> str:
        """Record that a client has left. Its key stays good, and its uploads are refused.

        Args:
            client: The client's number.

        Returns:
            The registry's new digest, to publish.

        Raises:
            FedsealError: The registry has no such client.
        """
        self._server.remove(client)
        return self._server.digest or ""

    def broadcast(self, *, last: bool = False, to: int | None = None) -> Broadcast:
        """Give the body that clients train from.

        Args:
            last: Whether training is over. Every client then fits its head, and uploads nothing.
            to: The client that it is for. With fingerprints, ask for each client's in turn.

        Returns:
            The `broadcast` for `RobWEClient.epochs` or `RobWEClient.train`.

        Raises:
            FedsealError: The client is not registered or has left, or a fingerprinted federation
                lacks its keeper or `to`.
        """
        return self._server.broadcast(to, last=last)

    def receive(self, upload: Upload) -> None:
        """Take in a client's upload. A bad one raises nothing, and its receipt gives the reason.

        Args:
            upload: What `RobWEClient.upload` returned.
        """
        self._server.receive(upload)

    def close_round(self) -> list[Receipt]:
        """Average the good uploads, and store the checkpoint.

        Returns:
            A receipt for each upload, with `client`, `accepted` and `reason`.

        Raises:
            FedsealError: The checkpoint cannot be written.
        """
        return self._server.close_round()

    def exchange(self) -> Exchange:
        """Give a framework's driver, such as Flower's strategy, its way into this server.

        Returns:
            What the driver works with in place of this class's other methods.
        """
        return exchange_for(self._server)
