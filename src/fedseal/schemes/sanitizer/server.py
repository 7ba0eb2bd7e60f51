"""Sanitizer for a hand-written server, whose clients and averaging stay as they are."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

from torch import Tensor, nn

from fedseal.errors import FedsealError
from fedseal.federation.exchange import Exchange, exchange_for
from fedseal.federation.messages import Upload
from fedseal.federation.opening import GivenNames, open_server
from fedseal.federation.screening import Screening
from fedseal.federation.signatures import takes_settings
from fedseal.models.weights import Weights, load_weights
from fedseal.schemes.sanitizer.scheme import SanitizerScheme
from fedseal.schemes.sanitizer.server_half import SanitizerServerHalf
from fedseal.schemes.sanitizer.settings import SanitizerSettings

StateDict = Mapping[str, Tensor]


@takes_settings(SanitizerSettings, Screening)
class Sanitizer:
    """Looks at each round's uploads, and at the end makes the model harmless and verifiable.

    Args:
        model: An image classifier, which is left as it is until `finish`.
        defence: A Dataset of clean (image, label) pairs that no client has, with images in [0, 1].
        clients: How many clients there are. They are numbered from 0.
        folder: Gets every key, the registry and a checkpoint after each round.
        resume: Whether to go on from the checkpoint in `folder`.
        seed: Decides the server's searches and its relearning, and not the keys.
        preset: "default", or "paper" for the published steps in place of the defaults below.
        names: The institutions, for the registry: a list, or a dict by client number and "server".
        **settings: Those of [sanitizer] and [screening].

    Raises:
        FedsealError: A setting is unknown or invalid, the model or the data are unsuitable, or
            `folder` holds another federation, or training that would be lost without `resume`.
    """

    def __init__(
        self,
        model: nn.Module,
        defence: Any,
        *,
        clients: int,
        folder: str | os.PathLike[str],
        resume: bool = False,
        seed: int = 0,
        preset: str = "default",
        names: GivenNames = None,
        **settings: Any,
    ) -> None:
        self._server = open_server(
            SanitizerScheme(),
            model,
            clients=clients,
            folder=folder,
            defence=defence,
            resume=resume,
            names=names,
            seed=seed,
            preset=preset,
            settings=settings,
        )

    @property
    def digest(self) -> str:
        """The registry's. Publish it before training, and again whenever the members change."""
        return self._server.digest or ""

    def add_client(self, name: str | None = None) -> int:
        """Make and register a key for a client that joins late.

        Args:
            name: The client's institution, for the registry.

        Returns:
            The client's number.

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
        return self.digest

    def inspect(
        self, sent: StateDict, uploads: Mapping[int, StateDict] | Sequence[StateDict | None]
    ) -> dict[int, Weights]:
        """Look at one round's uploads.

        Args:
            sent: The state_dict that the clients were sent.
            uploads: Those that came back: a dict by client number, or a list with a place for
                every client, which holds None for one that sent nothing.

        Returns:
            The uploads to average, by client number. A malformed one is left out, with its reason
            in the log.

        Raises:
            FedsealError: The list is too short to say whose each upload is.
        """
        server, by_client = self._server, _by_client(uploads, self._server.clients)
        server.start_from(sent, "The model that was sent")
        for client, weights in by_client.items():
            server.receive(Upload(client, server.round, cast(Weights, weights), samples=1))
        accepted = server.accepted()
        server.close_round()
        return {client: server.with_aliases(weights) for client, (weights, _) in accepted.items()}

    def finish(self, model: nn.Module) -> list[int]:
        """Relearn the final model in place, and complete the keys.

        Args:
            model: The model after the last round's average.

        Returns:
            The clients in whom a trigger was found. A key needs none to verify.

        Raises:
            FedsealError: A backdoor remains, or a key is unlearnt. `model` is then unchanged.
        """
        self._server.start_from(model.state_dict(), "The final model")
        self._server.finish()
        self._server.require_usable_result()
        load_weights(model, self._server.weights)
        findings = cast(SanitizerServerHalf, self._server.half).pipeline.findings
        return [client for client, found in findings.items() if found.is_reported]

    def exchange(self) -> Exchange:
        """Give a framework's driver, such as Flower's strategy, its way into this server.

        Returns:
            What the driver works with in place of this class's other methods.
        """
        return exchange_for(self._server)


def _by_client(
    uploads: Mapping[int, StateDict] | Sequence[StateDict | None], clients: int
) -> Mapping[int, StateDict]:
    if isinstance(uploads, Mapping):
        return uploads
    listed = list(uploads)
    if 0 < len(listed) < clients:
        raise FedsealError(
            f"A list of {len(listed)} uploads does not say which of the {clients} clients sent "
            "them, and a backdoor would be laid to the wrong one. Give a dict by client number, "
            "or put None in the place of each client that sent nothing."
        )
    return {client: upload for client, upload in enumerate(listed) if upload is not None}
