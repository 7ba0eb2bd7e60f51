"""Sanitizer as a Flower strategy, around the user's own."""

import copy
import logging
import math
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.exception import InconsistentMessageReplies
from flwr.serverapp.strategy import Result, Strategy
from torch import nn

from fedseal.errors import FedsealError
from fedseal.evidence.keys import key_name, load_key
from fedseal.federation.screening import Screening, capped
from fedseal.federation.server import log_refusal
from fedseal.flower import messages
from fedseal.flower.messages import as_record, content, from_record, weights_in
from fedseal.flower.roster import Roster, answered
from fedseal.loops.sanitizer import Sanitizer
from fedseal.models.weights import Weights
from fedseal.storage import read_bytes, tensors_to_bytes, write_atomically

log = logging.getLogger("fedseal")


class SanitizerStrategy(Strategy):
    """Shows each upload to a `Sanitizer` before `strategy` averages it, and relearns at the end.

    Clients may be stock ones. Those with `add_key_delivery` are sent their keys; the others' stay
    in `folder`, where members.json says whose each is. It waits up to `patience` seconds for
    nodes. Further keywords are those of `Sanitizer`.
    """

    def __init__(
        self,
        strategy: Strategy,
        model: nn.Module,
        defence: Any,
        *,
        clients: int,
        folder: str | os.PathLike[str],
        patience: float = 600,
        **settings: Any,
    ) -> None:
        self._sanitizer = Sanitizer(model, defence, clients=clients, folder=folder, **settings)
        self._inner, self._model, self._folder = strategy, copy.deepcopy(model), Path(folder)
        self._roster = Roster(self._folder, clients, patience, admits_stock=True)
        self._screening = Screening.checked(
            {n: v for n, v in settings.items() if n in Screening.model_fields}
        )
        self._count_name = getattr(strategy, "weighted_by_key", "num-examples")
        self._patience = patience
        self._sent: Weights = {}
        self._asked: list[int] = []

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int = 3,
        timeout: float = 3600,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """As Flower's. The result's arrays are the sanitised model."""
        logging.getLogger("flwr").info(
            "Publish this registry digest now: %s", self._sanitizer.digest
        )
        arrays = initial_arrays or as_record(self._model.state_dict())
        result = super().start(grid, arrays, num_rounds, timeout, *args, **kwargs)
        self._model.load_state_dict(from_record(result.arrays or arrays))
        self._sanitizer.finish(self._model)
        final = self._model.state_dict()
        write_atomically(
            self._folder / "models" / "global.safetensors", tensors_to_bytes(final, {})
        )
        result.arrays = as_record(final)
        self._deliver_keys(grid, final, timeout)
        return result

    def _deliver_keys(self, grid: Grid, final: Weights, timeout: float) -> None:
        registry = read_bytes(self._folder / "registry.json", "registry")

        def parcel(client: int) -> RecordDict:
            key = load_key(self._folder / "keys" / key_name(client))
            return content(final, key=key.to_bytes(), registry=registry)

        self._roster.online(grid)
        done = self._roster.reach(grid, self._roster.identified(), messages.KEY, parcel, timeout)
        if kept := sorted(set(range(self._roster.clients)) - set(done)):
            log.warning(
                "The keys of clients %s were not sent. They are in %s.", kept, self._folder / "keys"
            )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        orders = list(
            self._inner.configure_train(server_round, arrays, config, self._bounded(grid))
        )
        self._roster.online(grid)
        self._sent, self._asked = from_record(arrays), [m.metadata.dst_node_id for m in orders]
        return orders

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        by_client = {}
        for node, reply in answered(replies, self._asked).items():
            client = self._roster.client_at(node)
            if client is None:
                log_refusal(server_round - 1, f"at node {node}", "comes from an unknown client")
            elif not 0 < self._count_in(reply) < math.inf:
                log_refusal(server_round - 1, client, "has an impossible sample count")
            else:
                by_client[client] = reply
        uploads = {client: weights_in(by_client[client]) or {} for client in sorted(by_client)}
        accepted = self._sanitizer.inspect(self._sent, uploads)
        kept = [by_client[client] for client in accepted]
        self._make_alike(kept, list(accepted.values()))
        return self._inner.aggregate_train(server_round, kept) if kept else (None, None)

    def _count_in(self, reply: Message) -> float:
        records = list(reply.content.metric_records.values())
        count = records[0].get(self._count_name) if len(records) == 1 else None
        return count if isinstance(count, int | float) else 0

    def _make_alike(self, replies: list[Message], uploads: list[Weights]) -> None:
        """Flower's strategies give up the whole round over one reply that differs from the rest."""
        counts = [self._count_in(reply) for reply in replies]
        metrics = [dict(next(iter(r.content.metric_records.values()))) for r in replies]
        shared = {
            name
            for name, value in (metrics[0].items() if metrics else ())
            if all(name in own and _length(own[name]) == _length(value) for own in metrics)
        }
        for reply, weights, count, own in zip(replies, uploads, counts, metrics):
            own = {name: value for name, value in own.items() if name in shared}
            own[self._count_name] = capped(count, counts, self._screening)
            records: dict[str, Any] = {"arrays": as_record(weights), "metrics": MetricRecord(own)}
            reply.content = RecordDict({**reply.content.config_records, **records})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._inner.configure_evaluate(server_round, arrays, config, self._bounded(grid))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        try:
            return self._inner.aggregate_evaluate(server_round, replies)
        except InconsistentMessageReplies:
            log.warning(
                "Round %d: the evaluation replies disagree in form, and are skipped.", server_round
            )
            return None

    def summary(self) -> None:
        self._inner.summary()

    def _bounded(self, grid: Grid) -> Grid:
        return cast(Grid, _ImpatientGrid(grid, self._patience))


def _length(value: object) -> int | None:
    return len(value) if isinstance(value, list) else None


class _ImpatientGrid:
    """Flower's strategies poll for nodes without end, so the poll itself must give up."""

    def __init__(self, grid: Grid, patience: float) -> None:
        self._grid, self._patience, self._deadline = grid, patience, time.monotonic() + patience

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def get_node_ids(self) -> Iterable[int]:
        if time.monotonic() > self._deadline:
            raise FedsealError(
                f"Too few nodes connected within {self._patience:g} s. "
                "Start more, or raise the patience."
            )
        return self._grid.get_node_ids()
