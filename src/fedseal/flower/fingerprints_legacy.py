"""Fingerprints on Flower's legacy API, which its SecAgg+ workflow needs."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from flwr.common import EvaluateIns, FitIns, FitRes, Parameters, bytes_to_ndarray, ndarray_to_bytes
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from fedseal.errors import FedsealError
from fedseal.fingerprints.issuing import Fingerprinter
from fedseal.flower.copies import float_tensors
from fedseal.flower.names import NodeNames
from fedseal.flower.recipients import NodeRecipients
from fedseal.models.weights import Weights

log = logging.getLogger("fedseal")
Instruction = TypeVar("Instruction", FitIns, EvaluateIns)
Results = list[tuple[ClientProxy, FitRes]]


class LegacyFingerprintStrategy(Strategy):
    """What `FingerprintStrategy` gives for a strategy that has `configure_fit`.

    This API sends arrays without names. `tensor_names` gives them in order, which tracing needs
    for LoRA: otherwise it matches tensors by their values.
    """

    def __init__(
        self,
        strategy: Strategy,
        folder: str | os.PathLike[str],
        strength: float | None = None,
        *,
        names: Mapping[Any, str] | None = None,
        tensor_names: Iterable[str] = (),
        budget_mb: float | None = None,
        frozen: Iterable[str] = (),
        secret: bytes | None = None,
    ) -> None:
        given, self.inner = NodeNames(names), strategy
        self.fingerprints = Fingerprinter(
            folder, strength, budget_mb=budget_mb, frozen=frozen, secret=secret
        )
        self._recipients = NodeRecipients(given, self.fingerprints.folder)
        self._tensor_names = list(tensor_names)
        self._sent: dict[str, Weights] = {}

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        return self.inner.initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        chosen = self.inner.configure_fit(server_round, parameters, client_manager)
        issued, self._sent = self._issue(server_round, chosen)
        return issued

    def aggregate_fit(self, server_round: int, results: Results, failures: Any) -> Any:
        # Secure aggregation puts one and the same mean into the result of every survivor.
        is_mean = len({id(result.parameters) for _, result in results}) == 1
        restored = []
        for group in [results] if is_mean else [[result] for result in results]:
            try:
                restored += self._restored(group)
            except FedsealError as error:
                names = ", ".join(self._name_of(node) for node, _ in group)
                log.warning("The upload of node %s is left out. %s", names, error)
                failures = [*failures, error]
        parameters, metrics = self.inner.aggregate_fit(server_round, restored, failures)
        if parameters:
            self.fingerprints.remember(self._weights_in(parameters))
        return parameters, metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        chosen = self.inner.configure_evaluate(server_round, parameters, client_manager)
        return self._issue(server_round, chosen)[0]

    def aggregate_evaluate(self, server_round: int, results: Any, failures: Any) -> Any:
        return self.inner.aggregate_evaluate(server_round, results, failures)

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        return self.inner.evaluate(server_round, parameters)

    def _issue(
        self, server_round: int, chosen: list[tuple[ClientProxy, Instruction]]
    ) -> tuple[list[tuple[ClientProxy, Instruction]], dict[str, Weights]]:
        distinct = {id(given.parameters): given.parameters for _, given in chosen}
        unmarked = {key: self._weights_in(parameters) for key, parameters in distinct.items()}
        issued, sent = [], {}
        for node, given in self._admitted(chosen):
            weights = sent[node.cid] = unmarked[id(given.parameters)]
            copy = self.fingerprints.issue(weights, self._name_of(node), server_round)
            issued.append((node, replace(given, parameters=self._replaced(given.parameters, copy))))
        return issued, sent

    def _admitted(
        self, chosen: list[tuple[ClientProxy, Instruction]]
    ) -> list[tuple[ClientProxy, Instruction]]:
        on_grid: list[Any] = [node for node, _ in chosen if hasattr(node, "grid")]
        if on_grid:
            self._recipients.admitted(on_grid[0].grid, [node.node_id for node in on_grid])
        return [(node, given) for node, given in chosen if self._recipients.admits(_id_of(node))]

    def _name_of(self, node: ClientProxy) -> str:
        return self._recipients.of(_id_of(node))

    def _restored(self, group: Results) -> Results:
        """For results that all hold one upload, or one mean of uploads."""
        sent = [self._sent.get(node.cid) for node, _ in group]
        if sent[0] is None or any(weights is not sent[0] for weights in sent):
            raise FedsealError("It is not from one model that was sent in this round.")
        senders: dict[str, float] = {}
        for node, result in group:
            name = self._name_of(node)
            senders[name] = senders.get(name, 0) + (result.num_examples if len(group) > 1 else 1)
        upload = group[0][1].parameters
        mean = self.fingerprints.restore_mean(self._weights_in(upload), senders, sent[0])
        restored = self._replaced(upload, mean)
        return [(node, replace(result, parameters=restored)) for node, result in group]

    def _named(self, parameters: Parameters) -> dict[str, bytes]:
        count = len(parameters.tensors)
        names = self._tensor_names or list(map(str, range(count)))
        if len(names) != count:
            raise FedsealError(f"There are {count} arrays, and {len(names)} tensor_names.")
        return dict(zip(names, parameters.tensors))

    def _weights_in(self, parameters: Parameters) -> Weights:
        stored = self._named(parameters).items()
        return float_tensors({name: partial(bytes_to_ndarray, array) for name, array in stored})

    def _replaced(self, parameters: Parameters, weights: Weights) -> Parameters:
        tensors = [
            ndarray_to_bytes(weights[name].numpy()) if name in weights else array
            for name, array in self._named(parameters).items()
        ]
        return Parameters(tensors, parameters.tensor_type)


def _id_of(node: ClientProxy) -> int | str:
    """Only a client that a ServerApp reaches through its grid is a node that can be greeted."""
    return node.node_id if hasattr(node, "grid") else node.cid
