"""Which client each node is. A node's id may change at a restart; the key on its disk does not."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedseal.errors import FedsealError
from fedseal.federation.exchange import Exchange
from fedseal.flower.greeting import GREETING_SECONDS, Answer, greet
from fedseal.flower.messages import failure_of
from fedseal.flower.names import NodeNames
from fedseal.flower.places import Places

log = logging.getLogger("fedseal")
PAUSE = 1.0
_FAILURES_TO_GIVE_UP = 3


class Roster:
    """Greets nodes, checks who they are, and knows on which node each client is.

    Where the exchange admits it, a node without our handlers is known by its id alone.
    """

    def __init__(
        self, exchange: Exchange, patience: float, reopened: Collection[int], names: NodeNames
    ) -> None:
        self._exchange, self._server, self._patience = exchange, exchange.server, patience
        self._places = Places(exchange.server, reopened, names)
        self._greeted: set[int] = set()
        self._nodes: dict[int, int] = {}
        self._next_greeting: dict[int, float] = {}
        self._failures: Counter[int] = Counter()
        self._last_failure = ""

    def identified(self) -> list[int]:
        """The clients who proved a key of their own, and have not left."""
        members = self._places.members
        own = (client for name, client in members.items() if not name.startswith("node"))
        return [client for client in own if not self._server.has_left(client)]

    def online(self, grid: Grid, insist: bool = False) -> dict[int, int]:
        """Each connected client's node. Nodes not met before are asked who they are.

        One that gave no good answer is left alone for a while, unless the caller must `insist`.
        """
        connected, now = set(grid.get_node_ids()), time.monotonic()
        strangers = sorted(connected - self._greeted)
        if due := [n for n in strangers if insist or self._next_greeting.get(n, now) <= now]:
            self._greet(grid, due)
        return {
            client: node
            for client, node in self._nodes.items()
            if node in connected and not self._server.has_left(client)
        }

    def wait_for(self, grid: Grid, count: int) -> None:
        deadline, insist = time.monotonic() + self._patience, False
        while (present := len(self.online(grid, insist))) < count:
            failing = sum(times >= _FAILURES_TO_GIVE_UP for times in self._failures.values())
            if present == 0 and failing >= count:
                raise FedsealError(f"No node could say who it is. {self._last_failure}")
            if time.monotonic() > deadline:
                raise FedsealError(
                    f"Only {present} of {count} clients connected within {self._patience:g} s. "
                    "Start the others and check their logs, or raise the patience. "
                    + self._last_failure
                )
            time.sleep(PAUSE * insist)
            insist = True

    def reach(
        self,
        grid: Grid,
        clients: Collection[int],
        kind: str,
        content_for: Callable[[int], RecordDict],
        timeout: float,
    ) -> dict[int, Message]:
        """Each client's reply. One that fails is tried again, on whatever node it comes back."""
        replies: dict[int, Message] = {}
        deadline, insist = time.monotonic() + self._patience, False
        failures: Counter[int] = Counter()
        while True:
            online = self.online(grid, insist)
            waiting = {c: online[c] for c in clients if c in online and c not in replies}
            replies |= ask(grid, waiting, kind, content_for, timeout)
            failures.update(waiting.keys() - replies.keys())
            hopeful = [
                c for c in clients if c not in replies and failures[c] < _FAILURES_TO_GIVE_UP
            ]
            if not hopeful or time.monotonic() > deadline:
                return replies
            insist = any(client not in online for client in hopeful)
            time.sleep(PAUSE)

    def _greet(self, grid: Grid, nodes: list[int]) -> None:
        timeout = min(self._patience, GREETING_SECONDS)
        answers, met = greet(grid, nodes, timeout, federation=self._server.federation), []
        for node in nodes:
            if node not in answers:
                # So a silent node costs a tenth of the run's time at most.
                self._next_greeting[node] = time.monotonic() + 10 * timeout
                log.warning("Node %d did not answer within %g s, and is left out.", node, timeout)
            elif identity := self._identity_in(node, answers[node]):
                met.append((node, identity, answers[node].wish))
        for node, identity, wish in sorted(met, key=lambda one: one[2] is None):
            self._admit(node, identity, wish)
        self._places.save()

    def _identity_in(self, node: int, answer: Answer) -> str | None:
        if answer.identity:
            return answer.identity
        if self._exchange.admits_unproven_clients and not answer.offered_proof:
            log.info("Node %d is known by its id alone. %s", node, answer.failure)
            return f"node {node}"
        self._last_failure = f"Node {node} did not prove an identity. {answer.failure}"
        self._failures[node] += 1
        self._next_greeting[node] = time.monotonic() + GREETING_SECONDS
        if self._failures[node] == 1:
            log.warning("%s", self._last_failure)
        return None

    def _admit(self, node: int, identity: str, wish: object) -> None:
        self._greeted.add(node)
        self._failures.pop(node, None)
        if (client := self._places.take(node, identity, wish)) is not None:
            self._nodes[client] = node
            return
        self._last_failure = (
            f"Node {node} ({identity}) is none of the {self._server.clients} clients, and is left "
            "out. A place with a name needs the node in names=. To add a place, resume with more "
            "clients. If the node has lost its folder, resume with replace=[ITS NUMBER], and "
            "give it that number as its partition-id."
        )
        log.warning("%s", self._last_failure)


def ask(
    grid: Grid,
    nodes: dict[int, int],
    kind: str,
    content_for: Callable[[int], RecordDict],
    timeout: float,
) -> dict[int, Message]:
    """One message to each client's node, and the good replies by client."""
    if not nodes:
        return {}
    messages = [Message(content_for(client), node, kind) for client, node in nodes.items()]
    return answered(grid.send_and_receive(messages, timeout=timeout), nodes)


def answered(replies: Iterable[Message], nodes: dict[int, int]) -> dict[int, Message]:
    """By client. A dead node's error comes from the SuperLink, and a late reply does not come."""
    by_node, good = {reply.metadata.src_node_id: reply for reply in replies}, {}
    for client, node in sorted(nodes.items()):
        if node in by_node and by_node[node].has_content():
            good[client] = by_node[node]
        else:
            cause = failure_of(by_node[node]) if node in by_node else ""
            log.warning("Client %d failed, or did not answer in time. %s", client, cause)
    return good
