"""RobWE as a Flower strategy."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from torch import Tensor, nn

from fedseal.errors import FedsealError
from fedseal.federation.records import Upload
from fedseal.federation.sampling import sample_clients
from fedseal.flower import messages
from fedseal.flower.messages import as_record, content, values_in, weights_in
from fedseal.flower.roster import Roster, answered
from fedseal.loops.robwe_server import RobWEServer
from fedseal.storage import read_bytes

log = logging.getLogger("fedseal")


class RobWEStrategy(Strategy):
    """Enrols `clients` nodes, trains `model`'s body with them, and leaves each with its model.

    It waits up to `patience` seconds for a node that it needs. Further keywords are those of
    `RobWEServer`, which it keeps as `server`.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        *,
        clients: int,
        folder: str | os.PathLike[str],
        fraction: float = 1.0,
        seed: int = 0,
        patience: float = 600,
        **settings: Any,
    ) -> None:
        if not 0 < fraction <= 1:
            raise FedsealError(f"fraction must be above 0 and at most 1, not {fraction}.")
        self.server = RobWEServer(model, example, clients=clients, folder=folder, **settings)
        self._roster = Roster(Path(folder), clients, patience, admits_stock=False)
        self._folder, self._fraction, self._seed = Path(folder), fraction, seed
        self._asked: dict[int, int] = {}

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int = 3,
        timeout: float = 3600,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """As Flower's, but training starts from the model's weights, and the result is its body."""
        everyone = range(self._roster.clients)
        if self.server.round == 0:
            self._enrol(grid, timeout)
        body = as_record(self.server.broadcast().weights)
        result = super().start(
            grid, body, max(0, num_rounds - self.server.round), timeout, *args, **kwargs
        )
        last, registry = (
            self.server.broadcast(),
            read_bytes(self._folder / "registry.json", "registry"),
        )
        final = {"round": last.round, "registry": registry}
        done = self._roster.reach(
            grid, everyone, messages.TRAIN, lambda _: content(last.weights, **final), timeout
        )
        if missing := sorted(set(everyone) - set(done)):
            log.warning("Clients %s lack the final model. Run again with resume=True.", missing)
        result.arrays = as_record(last.weights)
        return result

    def _enrol(self, grid: Grid, timeout: float) -> None:
        everyone = range(self._roster.clients)
        self._roster.wait_for(grid, len(everyone))
        replies = self._roster.reach(
            grid,
            everyone,
            messages.JOIN,
            lambda c: content(invitation=self.server.invite(c)),
            timeout,
        )
        if missing := sorted(set(everyone) - set(replies)):
            raise FedsealError(f"Clients {missing} could not join. Their logs give the cause.")
        digest = self.server.register(values_in(r).get("commitment", b"") for r in replies.values())
        logging.getLogger("flwr").info(
            "Publish this registry digest now, to date the keys: %s", digest
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._roster.wait_for(grid, 1)
        online, broadcast = self._roster.online(grid), self.server.broadcast()
        sampled = sample_clients(self._roster.clients, self._fraction, self._seed, broadcast.round)
        self._asked = {online[client]: client for client in sampled if client in online}
        return [
            Message(content(broadcast.weights, round=broadcast.round), node, messages.TRAIN)
            for node in self._asked
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        good = answered(replies, self._asked)
        for node in sorted(good, key=self._asked.__getitem__):
            round = values_in(good[node]).get("round", -1)
            self.server.receive(Upload(self._asked[node], round, weights_in(good[node]) or {}, 1))
        accepted = sum(receipt.accepted for receipt in self.server.close_round())
        counts = {
            "asked": len(self._asked),
            "accepted": accepted,
            "flagged": len(self.server.flagged),
        }
        return as_record(self.server.broadcast().weights), MetricRecord(dict(counts))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        logging.getLogger("flwr").info("RobWE with %d clients", self._roster.clients)
