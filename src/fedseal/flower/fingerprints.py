"""`FingerprintStrategy`: a copy of its own for each node, around any strategy."""

import logging
import os
from collections.abc import Collection, Iterable, Mapping
from functools import wraps
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedseal.errors import FedsealError
from fedseal.federation.likeness import resembles
from fedseal.fingerprints.issuing import Fingerprinter
from fedseal.flower.copies import RecordCopies, float_weights, key_of_model, replaced
from fedseal.flower.members_grid import members_grid
from fedseal.flower.names import NodeNames
from fedseal.flower.recipients import NodeRecipients
from fedseal.flower.wrapping import StrategyWrapper
from fedseal.models.weights import Weights

log = logging.getLogger("fedseal")


class FingerprintStrategy(StrategyWrapper):
    """Fingerprints each model that `strategy` sends, and restores each upload before it is read.

    It must be the outermost wrapper, and clients must reply with weights, not with their changes.
    A strategy of the legacy API, which SecAgg+ needs, gives one of that API.

    Args:
        strategy: Any strategy of Flower's or yours, `RobWEStrategy` or `SanitizerStrategy`.
        folder: The keeper's folder.
        strength: The offset's size as a share of each weight. By default it follows the model.
        names: The institutions, by `node_identity` or by node id. With any identity in it, only
            named nodes are sent a model. Otherwise the rest are on record under their identity or
            their id, or around a scheme as client-N.
        marked: The keys of further `ArrayRecord`s that are known to hold weights.
        unmarked: The keys of further `ArrayRecord`s that hold none, and are sent as they are.
        tensor_names: On the legacy API, which sends no names, those of the arrays in order.
        budget_mb: The disk space for unmarked models, of which the oldest go first.
        frozen: Patterns of the names of tensors that get no offset.
        secret: Makes an experiment repeatable, and its results then prove nothing.

    Attributes:
        fingerprints: The keeper, a `Fingerprinter`.

    Raises:
        FedsealError: A name is not bound to a node. Later, a node would have two names, it is
            unclear whether a record holds weights, or no upload of a whole run could be
            restored.
    """

    def __init__(
        self,
        strategy: Strategy,
        folder: str | os.PathLike[str],
        strength: float | None = None,
        *,
        names: Mapping[Any, str] | None = None,
        marked: Collection[str] = (),
        unmarked: Collection[str] = (),
        tensor_names: Iterable[str] = (),
        budget_mb: float | None = None,
        frozen: Iterable[str] = (),
        secret: bytes | None = None,
    ) -> None:
        if list(tensor_names):
            raise FedsealError("An ArrayRecord names its arrays itself. Leave out tensor_names.")
        super().__init__(strategy)
        given, self._is_delegated = NodeNames(names), hasattr(strategy, "use_fingerprints")
        self.fingerprints = Fingerprinter(
            folder, strength, budget_mb=budget_mb, frozen=frozen, secret=secret
        )
        self._recipients = NodeRecipients(given, self.fingerprints.folder)
        self._copies = RecordCopies(self.fingerprints, marked, unmarked)
        self._sent: dict[int, dict[str, Weights]] = {}
        self._has_restored, self._last_refusal = False, ""
        if self._is_delegated:
            scheme: Any = strategy
            scheme.use_fingerprints(self.fingerprints)
            if names:
                scheme.name_nodes(names)
            scheme.copies = self._copies

    # Without `wraps`, help() would show this signature in place of that of `__init__`.
    @wraps(__init__, assigned=())  # type: ignore[misc]
    def __new__(cls, strategy: Any = None, *args: Any, **kwargs: Any) -> Any:
        if hasattr(strategy, "configure_fit"):
            from fedseal.flower.fingerprints_legacy import LegacyFingerprintStrategy

            return LegacyFingerprintStrategy(strategy, *args, **kwargs)
        return super().__new__(cls)

    def start(self, *args: Any, **kwargs: Any) -> Any:
        """Run the wrapped strategy, with a copy of its own for each node.

        Args:
            *args: The arguments of Flower's `Strategy.start`: the grid, the arrays and so on.
            **kwargs: Its keywords.

        Returns:
            Flower's result, whose arrays are the unmarked model.

        Raises:
            FedsealError: No upload of the whole run could be restored.
        """
        if self._is_delegated:
            return self.inner.start(*args, **kwargs)
        self._has_restored, self._last_refusal = False, ""
        result = super().start(*args, **kwargs)
        if self._last_refusal and not self._has_restored:
            raise FedsealError(
                f"No upload could be restored, so no model was trained. {self._last_refusal}"
            )
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        orders = super().configure_train(server_round, arrays, config, self._members_of(grid))
        messages = self._for_members(orders, grid)
        self._sent = self._issue(server_round, arrays, messages)
        return messages

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        orders = super().configure_evaluate(server_round, arrays, config, self._members_of(grid))
        messages = self._for_members(orders, grid)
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
            self.fingerprints.remember(float_weights(arrays))
        return arrays, metrics

    def _members_of(self, grid: Grid) -> Grid:
        def nodes(insist: bool) -> list[int]:
            return self._recipients.admitted(grid, grid.get_node_ids(), insist)

        return grid if self._is_delegated else members_grid(grid, nodes)

    def _for_members(self, orders: Iterable[Message], grid: Grid) -> list[Message]:
        """A strategy may also address nodes that it did not get from its grid."""
        messages = list(orders)
        if self._is_delegated:
            return messages
        nodes = self._recipients.admitted(grid, {m.metadata.dst_node_id for m in messages})
        return [message for message in messages if message.metadata.dst_node_id in nodes]

    def _issue(
        self, server_round: int, arrays: ArrayRecord, messages: list[Message]
    ) -> dict[int, dict[str, Weights]]:
        """Returns, for each node, the unmarked weights of its marked records, the model first."""
        sent: dict[int, dict[str, Weights]] = {}
        if self._is_delegated:
            return sent
        copies = self._copies
        copies.begin_messages()
        for message in messages:
            content, node = message.content, message.metadata.dst_node_id
            if (model_key := key_of_model(content, arrays)) is None:
                continue
            records, name = content.array_records, self._recipients.of(node)
            others = copies.beside_model(content, model_key)
            own = {k: copies.copy_beside_model(content, k, name, server_round) for k in others}
            own[model_key] = copies.copy_of(records[model_key], name, server_round)
            # The strategy gives every node one and the same content.
            message.content = RecordDict({**content, **own})
            sent[node] = {key: copies.weights_of(records[key]) for key in (model_key, *others)}
        return sent

    def _restore(self, reply: Message) -> bool:
        """False if the reply must be left out, because its offset cannot be taken off."""
        node, records = reply.metadata.src_node_id, reply.content.array_records
        name, restored = self._recipients.of(node), {}
        keys = [key for key in records if key not in self._copies.unmarked]
        try:
            if records and node not in self._sent:
                raise FedsealError("It was sent no model in this round.")
            for key, record in records.items():
                upload = float_weights(record)
                if sent := _source_of(key, upload, self._sent[node], keys):
                    restored[key] = replaced(record, self.fingerprints.restore(upload, name, sent))
        except FedsealError as error:
            self._last_refusal = f"The upload of node {name} is left out. {error}"
            log.warning("%s", self._last_refusal)
            return False
        self._has_restored = True
        reply.content = RecordDict({**reply.content, **restored})
        return True


def _source_of(
    key: str, upload: Weights, sent: dict[str, Weights], keys: list[str]
) -> Weights | None:
    """The weights from whose copy a reply's record was trained, if it holds weights at all.

    `keys` are those of the reply's records that the user has not declared to be unmarked.
    """
    model_key = next(iter(sent))
    if key == model_key or (keys == [key] and key not in sent):
        return sent[model_key]
    if key not in keys:
        return None
    if key in sent:
        return sent[key]
    return next((weights for weights in sent.values() if resembles(upload, weights)), None)
