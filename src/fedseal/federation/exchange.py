"""The way into a server for a driver, such as Flower's strategy.

A driver only carries tensors and small values between the server and its clients. What those are
depends on the scheme, and an `Exchange` says it, so that a driver never asks which scheme it runs.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedseal.federation.checkpoint import REGISTRY_FILE
from fedseal.federation.messages import Upload
from fedseal.federation.server import Server
from fedseal.models.weights import Weights
from fedseal.storage import read_bytes, write_weights

SAMPLES = "num-examples"
"""The metric in which a client that runs fedseal gives its sample count."""


@dataclass(frozen=True)
class Delivery:
    """What a driver carries to one client."""

    weights: Weights
    values: dict[str, Any] = field(default_factory=dict)
    """Numbers and bytes that go with the weights."""
    frozen: Weights = field(default_factory=dict)
    """Tensors that never train, for a client that lacks them. No aggregator should see them."""


class Exchange(ABC):
    """What passes between `server` and its clients, from their joining to their final models."""

    invites_clients: bool
    """Whether a client must answer `Server.invite` before it trains."""
    admits_unproven_clients: bool
    """Whether a client may take part under the framework's id for it, with no key of its own."""
    last_message: str
    """The name of the client's handler for `last_delivery`."""

    def __init__(self, server: Server) -> None:
        self.server = server

    @property
    def awaits_founders(self) -> bool:
        """Whether clients must join before the next round can begin."""
        return self.invites_clients and self.server.round == 0

    @abstractmethod
    def first_model(self, given: Weights | None) -> Weights:
        """The model to begin with, whose names, order and types every message then keeps.

        `given` is the one that the user passed to the framework.
        """

    @abstractmethod
    def delivery(self, client: int) -> Delivery | None:
        """What a client trains or evaluates. None if the framework's own message will do."""

    @abstractmethod
    def upload_of(
        self,
        client: int,
        weights: Weights,
        values: Mapping[str, Any],
        metrics: Mapping[str, Any],
        count_name: str,
    ) -> Upload:
        """A client's reply. `count_name` is the metric by which the framework weights replies."""

    @abstractmethod
    def round_metrics(self, asked: int, accepted: int) -> dict[str, int]:
        """What to add to the framework's metrics of a round."""

    def finish(self) -> None:
        """After the last round, the scheme's work on the model. It refuses an unusable result."""
        self.server.finish()
        self.server.require_usable_result()

    def last_delivery(self, client: int) -> Delivery:
        """A client's final model, with the registry if the scheme has one."""
        server = self.server
        values: dict[str, Any] = {"round": server.round, "federation": server.federation}
        if server.key:
            values["registry"] = read_bytes(server.folder / REGISTRY_FILE, "registry")
        return Delivery(server.broadcast(client).weights, values)

    @abstractmethod
    def advice_on_undelivered(self, clients: Sequence[int]) -> str:
        """What to tell the operator about clients whom the last delivery did not reach."""


class InvitedClientExchange(Exchange):
    """With clients that run the scheme's client half, and make their own keys and heads."""

    invites_clients = True
    admits_unproven_clients = False
    last_message = "finish"

    def first_model(self, given: Weights | None) -> Weights:
        return self.server.weights

    def delivery(self, client: int) -> Delivery:
        server = self.server
        sent = server.broadcast(client).weights
        body = {name: tensor for name, tensor in sent.items() if name in server.weights}
        frozen = {name: tensor for name, tensor in sent.items() if name not in body}
        return Delivery(body, {"round": server.round, "federation": server.federation}, frozen)

    def upload_of(
        self,
        client: int,
        weights: Weights,
        values: Mapping[str, Any],
        metrics: Mapping[str, Any],
        count_name: str,
    ) -> Upload:
        round, samples = values.get("round", -1), metrics.get(SAMPLES, 0)
        return Upload(client, round, weights, samples, values.get("key_digest"))

    def round_metrics(self, asked: int, accepted: int) -> dict[str, int]:
        return {"asked": asked, "accepted": accepted, "flagged": len(self.server.flagged)}

    def advice_on_undelivered(self, clients: Sequence[int]) -> str:
        return f"Clients {clients} lack the final model. Run again with resume=True."


class StockClientExchange(Exchange):
    """With a framework's own clients, which train the whole model and get their keys at the end."""

    invites_clients = False
    admits_unproven_clients = True
    last_message = "key"

    def first_model(self, given: Weights | None) -> Weights:
        own = self.server.with_aliases(self.server.weights)
        if not given:
            declared = self.server.inputs.model.state_dict()
            return {name: own[name] for name in declared if name in own}
        if self.server.has_stored_model:
            # A restarted app passes its untrained model again, which would undo the training.
            return {name: own.get(name, like).to(like) for name, like in given.items()}
        return given

    def delivery(self, client: int) -> Delivery | None:
        if not self.server.sends_own_models:
            return None
        return Delivery(self.server.broadcast(client).weights)

    def upload_of(
        self,
        client: int,
        weights: Weights,
        values: Mapping[str, Any],
        metrics: Mapping[str, Any],
        count_name: str,
    ) -> Upload:
        return Upload(client, self.server.round, weights, metrics.get(count_name, 0))

    def round_metrics(self, asked: int, accepted: int) -> dict[str, int]:
        return {}

    def finish(self) -> None:
        """A stock client may have nowhere to keep the final model, so the server's folder does."""
        super().finish()
        file = self.server.folder / "models" / "global.safetensors"
        write_weights(file, self._whole(self.server.weights))

    def last_delivery(self, client: int) -> Delivery:
        common, key = super().last_delivery(client), self.server.issued[client]
        return Delivery(self._whole(common.weights), common.values | {"key": key.to_bytes()})

    def advice_on_undelivered(self, clients: Sequence[int]) -> str:
        folder = self.server.key_file(None).parent
        return f"The keys of clients {clients} were not sent. They are in {folder}."

    def _whole(self, weights: Weights) -> Weights:
        return self.server.with_aliases(weights | self.server.frozen.weights)


def exchange_for(server: Server) -> Exchange:
    """A scheme that issues the keys itself asks nothing of its clients, so stock ones will do."""
    if server.scheme.issues_keys:
        return StockClientExchange(server)
    return InvitedClientExchange(server)
