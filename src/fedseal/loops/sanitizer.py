"""Sanitizer for a hand-written server, whose clients and averaging stay as they are."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

from torch import Tensor, nn

from fedseal.errors import FedsealError
from fedseal.federation.messages import Upload
from fedseal.loops.server import GivenNames, open_server
from fedseal.models.weights import Weights, load_weights
from fedseal.schemes.sanitizer import scheme
from fedseal.schemes.sanitizer.server import SanitizerServerHalf

StateDict = Mapping[str, Tensor]


class Sanitizer:
    """Looks at each round's uploads, and at the end makes the model harmless and verifiable.

    `defence` is a Dataset of clean (image, label) pairs that no client has, with images in
    [0, 1]. `folder` gets every key, the registry and a checkpoint a round, from which `resume`
    goes on. `names` are the institutions, for the registry: a list, or a dict by client number and
    "server". `settings` are those of [sanitizer] and [screening] in an experiment file.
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
            scheme.Sanitizer(),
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
        """Make and register a key for a client that joins late, and return its number."""
        return self._server.add_client(name)

    def remove(self, client: int) -> str:
        """Record that a client has left, and return the digest to publish. Its key stays good."""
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
        accepted = server.half.accepted()
        server.close_round()
        return {client: server.with_aliases(weights) for client, (weights, _) in accepted.items()}

    def finish(self, model: nn.Module) -> list[int]:
        """Relearn the final model in place, and complete the keys.

        Returns:
            The clients in whom a trigger was found. A key needs none to verify.

        Raises:
            FedsealError: The default relearning left a key unlearnt. `model` is then unchanged.
        """
        self._server.start_from(model.state_dict(), "The final model")
        self._server.finish()
        self._server.require_usable_result()
        load_weights(model, self._server.weights)
        findings = cast(SanitizerServerHalf, self._server.half).pipeline.findings
        return [client for client, found in findings.items() if found.is_reported]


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
