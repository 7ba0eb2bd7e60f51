"""`FingerprintStrategy`: a copy of its own for each node, around any strategy."""

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedseal.errors import FedsealError
from fedseal.fingerprints.issuing import Fingerprinter
from fedseal.flower.fingerprints_arrays import NodeNames, float_tensors
from fedseal.flower.wrapping import StrategyWrapper
from fedseal.models.weights import Weights

log = logging.getLogger("fedseal")


class FingerprintStrategy(StrategyWrapper):
    """Fingerprints each model that `strategy` sends, and restores each upload before it is read.

    It must be the outermost wrapper, and clients must reply with weights, not with their changes.
    A node is on record under its id, or under its entry in `names`. The other arguments are those
    of `Fingerprinter`. A strategy of the legacy API, which SecAgg+ needs, gives one of that API.
    """

    def __new__(cls, strategy: Any = None, *args: Any, **kwargs: Any) -> Any:
        if hasattr(strategy, "configure_fit"):
            from fedseal.flower.fingerprints_legacy import LegacyFingerprintStrategy

            return LegacyFingerprintStrategy(strategy, *args, **kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        strategy: Strategy,
        folder: str | os.PathLike[str],
        strength: float | None = None,
        *,
        names: Mapping[int, str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(strategy)
        self.fingerprints = Fingerprinter(folder, strength, **options)
        self._names = NodeNames(names)
        self._sent: dict[int, tuple[str, Weights]] = {}
        self._is_delegated = hasattr(strategy, "use_fingerprints")
        if self._is_delegated:
            strategy.use_fingerprints(self.fingerprints)  # type: ignore[attr-defined]

    def start(self, *args: Any, **kwargs: Any) -> Any:
        start = self.inner.start if self._is_delegated else super().start
        return start(*args, **kwargs)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._sent = self._issue(server_round, arrays, messages)
        return messages

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_evaluate(server_round, arrays, config, grid))
        self._issue(server_round, arrays, messages)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._is_delegated:
            return super().aggregate_train(server_round, replies)
        restored = [reply for reply in replies if reply.has_error() or self._restore(reply)]
        arrays, metrics = super().aggregate_train(server_round, restored)
        if arrays:
            self.fingerprints.remember(_weights_in(arrays))
        return arrays, metrics

    def _issue(
        self, server_round: int, arrays: ArrayRecord, messages: list[Message]
    ) -> dict[int, tuple[str, Weights]]:
        """Returns, for each node, the name of the record that holds its model, and that model."""
        sent: dict[int, tuple[str, Weights]] = {}
        if self._is_delegated:
            return sent
        unmarked = {id(arrays): _weights_in(arrays)}
        # Kept to the end, so that no record's id passes to another.
        contents = [message.content for message in messages]
        for message, content in zip(messages, contents):
            records, node = content.array_records, message.metadata.dst_node_id
            if not records:
                continue
            key = next((key for key in records if records[key] is arrays), next(iter(records)))
            if id(records[key]) not in unmarked:
                unmarked[id(records[key])] = _weights_in(records[key])
            weights = unmarked[id(records[key])]
            copy = self.fingerprints.issue(weights, self._names.of(node), server_round)
            # The strategy gives every node one and the same content.
            message.content = RecordDict({**content, key: _replaced(records[key], copy)})
            sent[node] = key, weights
        return sent

    def _restore(self, reply: Message) -> bool:
        """False if the reply must be left out, because its offset cannot be taken off."""
        node, records = reply.metadata.src_node_id, reply.content.array_records
        try:
            if not records:
                return True
            if node not in self._sent:
                raise FedsealError("It was sent no model in this round.")
            key, sent = self._sent[node]
            if key not in records:
                key = next((k for k in records if sent.keys() & records[k].keys()), min(records))
            upload = self.fingerprints.restore(
                _weights_in(records[key]), self._names.of(node), sent
            )
        except FedsealError as error:
            log.warning("The upload of node %s is left out. %s", self._names.of(node), error)
            return False
        reply.content = RecordDict({**reply.content, key: _replaced(records[key], upload)})
        return True


def _weights_in(record: ArrayRecord) -> Weights:
    return float_tensors({name: array.numpy for name, array in record.items()})


def _replaced(record: ArrayRecord, weights: Weights) -> ArrayRecord:
    """In the record's own order, since some strategies match arrays by position."""
    return ArrayRecord(
        {n: Array(weights[n].numpy()) if n in weights else array for n, array in record.items()}
    )
