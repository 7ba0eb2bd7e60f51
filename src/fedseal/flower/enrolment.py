"""The server's exchanges with nodes outside the rounds: joining, and the final model."""

import logging
from collections.abc import Collection

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedseal.errors import FedsealError
from fedseal.federation.exchange import Exchange
from fedseal.federation.invitation import Acceptance
from fedseal.flower import messages
from fedseal.flower.messages import content, values_in
from fedseal.flower.names import NodeNames
from fedseal.flower.roster import Roster, ask

log = logging.getLogger("fedseal")


class Enrolment:
    """Invites each node once a run, and registers those that make their own keys."""

    def __init__(
        self, exchange: Exchange, patience: float, replaced: Collection[int], names: NodeNames
    ) -> None:
        self._exchange, self._server, self._replaced = exchange, exchange.server, set(replaced)
        self._roster = Roster(exchange, patience, replaced, names)
        self._joined: dict[int, int] = {}
        self._invited_in: dict[int, int] = {}
        self._published: str | None = None
        self.timeout = 3600.0

    def begin(self, grid: Grid, founders: int) -> None:
        """Before the first round, `founders` clients must have joined."""
        if self._exchange.awaits_founders:
            self._roster.wait_for(grid, founders)
            present = self._roster.online(grid)
            replies = self._roster.reach(grid, present, messages.JOIN, self._invite, self.timeout)
            if missing := sorted(present.keys() - replies.keys()):
                raise FedsealError(f"Clients {missing} could not join. The log gives the cause.")
            self._server.register(map(_acceptance_in, replies.keys(), replies.values()))
            self._joined = {c: reply.metadata.src_node_id for c, reply in replies.items()}
        self._announce_digest()

    def wait_for_one(self, grid: Grid) -> None:
        self._roster.wait_for(grid, 1)

    def present(self, grid: Grid, insist: bool = False) -> dict[int, int]:
        """The node of each client that can train now. One that has just come is invited first."""
        online = self._roster.online(grid, insist)
        if not self._exchange.invites_clients:
            return online
        # A node that fails to join is asked once a round, and not at each poll.
        new = {
            client: node
            for client, node in online.items()
            if self._joined.get(client) != node and self._invited_in.get(node) != self._server.round
        }
        self._invited_in |= dict.fromkeys(new.values(), self._server.round)
        for client, reply in ask(grid, new, messages.JOIN, self._invite, self.timeout).items():
            try:
                self._server.register([_acceptance_in(client, reply)])
                self._joined[client] = new[client]
            except FedsealError as error:
                log.warning("Client %d is left out. %s", client, error)
        self._announce_digest()
        return {client: node for client, node in online.items() if self._joined.get(client) == node}

    def _invite(self, client: int) -> RecordDict:
        invitation = self._server.invite(client, client in self._replaced)
        return content(invitation=invitation.to_bytes(), federation=self._server.federation)

    def _announce_digest(self) -> None:
        if self._server.digest != self._published:
            self._published = self._server.digest
            logging.getLogger("flwr").info(
                "Publish this registry digest now, to date the keys: %s", self._published
            )

    def deliver(self, grid: Grid) -> None:
        """Send each client its final model, and what the scheme hands over with it."""
        server = self._server
        self.present(grid)
        kind = messages.query(self._exchange.last_message)
        done = self._roster.reach(grid, self._roster.identified(), kind, self._parcel, self.timeout)
        missing = [c for c in range(server.clients) if c not in done and not server.has_left(c)]
        if missing:
            log.warning("%s", self._exchange.advice_on_undelivered(missing))
        unmarked = [c for c, reply in done.items() if values_in(reply).get("marked") is False]
        if unmarked:
            raise FedsealError(
                f"The models of clients {unmarked} do not verify, and their logs give the cause. "
                "The training is kept. Mend that and run again with resume=True, or end without "
                f"them by adding remove={unmarked}."
            )

    def _parcel(self, client: int) -> RecordDict:
        delivery = self._exchange.last_delivery(client)
        return content(delivery.weights, **delivery.values)


def _acceptance_in(client: int, reply: Message) -> Acceptance:
    acceptance = Acceptance.from_bytes(values_in(reply).get("commitment", b""))
    if acceptance.client != client:
        raise FedsealError(f"Client {client} answered for another client.")
    return acceptance
