"""Any scheme's server as a Flower strategy, by itself or around the user's own."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.exception import InconsistentMessageReplies
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from fedseal.errors import FedsealError
from fedseal.federation.exchange import Delivery, Exchange
from fedseal.federation.messages import Upload
from fedseal.federation.rounds import Rounds
from fedseal.federation.sampling import sample_clients
from fedseal.fingerprints.issuing import Fingerprinter
from fedseal.flower import messages
from fedseal.flower.copies import RecordCopies, key_of_model
from fedseal.flower.enrolment import Enrolment
from fedseal.flower.members_grid import members_grid
from fedseal.flower.messages import as_record, from_record, in_form_of, values_in, weights_in
from fedseal.flower.names import NodeNames
from fedseal.flower.replies import made_alike, metrics_in
from fedseal.flower.roster import answered
from fedseal.flower.wrapping import StrategyWrapper
from fedseal.models.weights import Weights

log = logging.getLogger("fedseal")


class SchemeStrategy(StrategyWrapper):
    """Enrols nodes, shows each upload to the exchange's server, and delivers the models.

    `strategy` samples, averages and evaluates. Without one, a seeded `fraction` of the clients
    trains and the server averages. Training begins once `founders` clients have joined.
    """

    def __init__(
        self,
        exchange: Exchange,
        strategy: Strategy | None = None,
        *,
        fraction: float = 1.0,
        seed: int = 0,
        patience: float = 600,
        founders: int | None = None,
        remove: Collection[int] = (),
        replace: Collection[int] = (),
        names: NodeNames | None = None,
    ) -> None:
        server = exchange.server
        if not 0 < fraction <= 1:
            raise FedsealError(f"fraction must be above 0 and at most 1, not {fraction}.")
        if founders is not None and not 1 <= founders <= server.clients:
            raise FedsealError(f"founders must be from 1 to clients, not {founders}.")
        super().__init__(strategy or FedAvg(fraction_evaluate=0))
        self._server, self._wraps, self._patience = server, strategy is not None, patience
        self._exchange, self._fraction, self._seed = exchange, fraction, seed
        for client in remove:
            server.remove(client)
        self._founders = founders or sum(not server.has_left(c) for c in range(server.clients))
        self._names = names or NodeNames(clients=server.clients)
        self._enrolment = Enrolment(exchange, patience, replace, self._names)
        self.copies: RecordCopies | None = None
        """`FingerprintStrategy` sets this, for what a wrapped strategy sends beside the model."""
        self._form = ArrayRecord()
        self._asked: dict[int, int] = {}
        self._rounds = Rounds(server, self._wraps)

    def use_fingerprints(self, keeper: Fingerprinter) -> None:
        """`FingerprintStrategy` calls this, because a scheme must see uploads as they came."""
        self._server.use_fingerprints(keeper)

    def name_nodes(self, names: Mapping[Any, str]) -> None:
        """Add the names that `FingerprintStrategy` was given."""
        self._names.add(names)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int = 3,
        timeout: float = 3600,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Enrol the nodes, train, and leave each node with its model.

        Args:
            grid: Flower's grid.
            initial_arrays: The model that stock clients start from. Nodes that keep a head start
                from the server's model, as all do after a restart.
            num_rounds: Under RobWE, the rounds in all, with those closed before a restart. Under
                Sanitizer, the rounds to add.
            timeout: How many seconds to wait for a round's replies.
            *args: Further arguments of Flower's `Strategy.start`.
            **kwargs: Its keywords, such as `train_config` and `evaluate_fn`.

        Returns:
            Flower's result, whose arrays are the shared model.

        Raises:
            FedsealError: Too few nodes joined, nothing was aggregated, or a final model would not
                verify.
        """
        server, self._enrolment.timeout = self._server, timeout
        self._rounds = Rounds(server, self._wraps)
        server.require_keeper()
        self._enrolment.begin(grid, self._founders)
        given = from_record(initial_arrays) if initial_arrays else None
        self._form = as_record(self._exchange.first_model(given))
        result = super().start(
            grid, self._form, self._rounds_left(num_rounds), timeout, *args, **kwargs
        )
        self._rounds.require_training()
        self._follow(result.arrays or self._form)
        self._exchange.finish()
        shared, frozen = self._as_sent(server.weights), as_record(server.frozen.weights)
        result.arrays = ArrayRecord({**shared, **frozen})
        self._enrolment.deliver(grid)
        return result

    def _rounds_left(self, num_rounds: int) -> int:
        return max(0, num_rounds - self._server.round)

    def _as_sent(self, weights: Weights) -> ArrayRecord:
        return in_form_of(self._server.with_aliases(weights), self._form)

    def _follow(self, arrays: ArrayRecord) -> None:
        if self._wraps:
            self._server.start_from(from_record(arrays), "The strategy's model")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._follow(arrays)
        if self._wraps:
            orders = super().configure_train(server_round, arrays, config, self._members_of(grid))
            present = self._enrolment.present(grid)
        else:
            self._enrolment.wait_for_one(grid)
            present, server = self._enrolment.present(grid), self._server
            sampled = sample_clients(server.clients, self._fraction, self._seed, server.round)
            record = RecordDict({"arrays": arrays, "config": config})
            orders = [Message(record, present[c], "train") for c in sampled if c in present]
        addressed = self._addressed(orders, present, arrays)
        self._asked = {client: present[client] for client in addressed}
        return list(addressed.values())

    def _members_of(self, grid: Grid) -> Grid:
        def nodes(insist: bool) -> list[int]:
            return list(self._enrolment.present(grid, insist).values())

        return members_grid(grid, nodes, self._patience)

    def _addressed(
        self, orders: Iterable[Message], present: dict[int, int], arrays: ArrayRecord
    ) -> dict[int, Message]:
        """The orders for members, by client, each with a record of its own."""
        self._server.require_keeper()
        if self.copies:
            self.copies.begin_messages()
        clients = {node: client for client, node in present.items()}
        own = {clients[n]: o for o in orders if (n := o.metadata.dst_node_id) in clients}
        for client, order in own.items():
            if delivery := self._exchange.delivery(client):
                order.content = self._content_for(client, delivery, order.content, arrays)
        return own

    def _content_for(
        self, client: int, delivery: Delivery, shared: RecordDict, arrays: ArrayRecord
    ) -> RecordDict:
        server, content = self._server, RecordDict(dict(shared))
        model_key = key_of_model(shared, arrays) or "arrays"
        content[model_key] = self._as_sent(delivery.weights)
        if self.copies:
            recipient, round = server.recipient(client), server.round + 1
            for key in self.copies.beside_model(shared, model_key):
                if shared[key] is shared[model_key]:
                    content[key] = content[model_key]
                else:
                    content[key] = self.copies.copy_beside_model(shared, key, recipient, round)
        if delivery.values:
            name = next(iter(shared.config_records), "config")
            values = {messages.PREFIX + key: value for key, value in delivery.values.items()}
            values[messages.WANTS_METRICS] = self._wraps
            content[name] = ConfigRecord({**shared.config_records.get(name, {}), **values})
        if delivery.frozen:
            content[messages.FROZEN] = as_record(delivery.frozen)
        return content

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        server, good = self._server, answered(replies, self._asked)
        for client, reply in good.items():
            server.receive(self._upload_in(client, reply))
        arrays, metrics = None, None
        if self._wraps and (held := server.accepted()):
            accepted = {c: (self._as_sent(weights), count) for c, (weights, count) in held.items()}
            alike = made_alike(good, accepted, self.count_name)
            arrays, metrics = super().aggregate_train(server_round, alike)
        count = self._rounds.close(from_record(arrays) if arrays else None)
        if counts := self._exchange.round_metrics(len(self._asked), count):
            metrics = MetricRecord({**(metrics or {}), **counts})
        return self._as_sent(server.weights) if self._rounds.last_was_aggregated else None, metrics

    def _upload_in(self, client: int, reply: Message) -> Upload:
        weights, values, metrics = weights_in(reply) or {}, values_in(reply), metrics_in(reply)
        return self._exchange.upload_of(client, weights, values, metrics, self.count_name)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._follow(arrays)
        members = self._members_of(grid)
        orders = list(super().configure_evaluate(server_round, arrays, config, members))
        if not orders:
            return []
        return self._addressed(orders, self._enrolment.present(grid), arrays).values()

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        try:
            return super().aggregate_evaluate(server_round, replies)
        except InconsistentMessageReplies:
            log.warning(
                "Round %d: the evaluation replies disagree in form, and are skipped.", server_round
            )
            return None

    def summary(self) -> None:
        server = self._server
        logging.getLogger("flwr").info("%s with %d clients", server.scheme.name, server.clients)
        if self._wraps:
            super().summary()
