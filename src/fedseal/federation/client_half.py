"""What a client half does, and the halves without marks, on which the marked ones build.

FedAvg: McMahan et al., Communication-Efficient Learning of Deep Networks from Decentralized Data.
FedRep: Collins et al., Exploiting Shared Representations for Personalized Federated Learning.
"""

from typing import Any, Protocol

from fedseal.federation.messages import Broadcast, Phase, Plan, Upload
from fedseal.models.weights import Weights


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


class FedAvgClient:
    """Trains the whole model, and uploads what is not private.

    If every layer is private, this is local training.
    """

    def __init__(self, client: int, head: Weights, epochs: int) -> None:
        self.client, self._epochs = client, epochs
        self._head = head
        self._has_trained = False

    def _phases(self) -> tuple[Phase, ...]:
        return (Phase("all", self._epochs),)

    def _start(self, broadcast: Broadcast) -> Weights:
        return {**broadcast.weights, **self._head}

    def plan(self, broadcast: Broadcast) -> Plan:
        return Plan(self.client, broadcast.round, self._start(broadcast), self._phases())

    def upload(self, round: int, trained: Weights, samples: float) -> Upload:
        self.keep(trained)
        body = {name: tensor for name, tensor in trained.items() if name not in self._head}
        return Upload(self.client, round, body, samples)

    def last_plan(self, broadcast: Broadcast) -> Plan | None:
        return self.plan(broadcast) if self._head and not self._has_trained else None

    def keep(self, trained: Weights) -> None:
        self._head = {name: trained[name] for name in self._head}
        self._has_trained = True

    def private_weights(self) -> Weights:
        return self._head

    def state(self) -> Any:
        return self._head if self._has_trained else None

    def load_state(self, state: Any) -> None:
        if state is not None:
            self._head = {name: state[name].to(t.device) for name, t in self._head.items()}
            self._has_trained = True


class FedRepClient(FedAvgClient):
    """Trains its private head on the frozen body, then the body under the frozen head."""

    def __init__(
        self, client: int, head: Weights, epochs: int, head_epochs: int, refit_all: bool
    ) -> None:
        super().__init__(client, head, epochs)
        self._head_epochs, self._refit_all = head_epochs, refit_all

    def _phases(self) -> tuple[Phase, ...]:
        return Phase("head", self._head_epochs), Phase("body", self._epochs)

    def last_plan(self, broadcast: Broadcast) -> Plan | None:
        if self._has_trained and not self._refit_all:
            return None
        return Plan(self.client, broadcast.round, self._start(broadcast), self._phases()[:1])
