"""The name under which each node's copies are on record, where no scheme has a registry."""

import logging
import time
from collections.abc import Iterable
from pathlib import Path

from flwr.serverapp import Grid

from fedseal.errors import FedsealError
from fedseal.flower.greeting import GREETING_SECONDS, Answer, greet
from fedseal.flower.names import NodeNames
from fedseal.storage import read_json, write_json

log = logging.getLogger("fedseal")
_FILE = "nodes.json"


class NodeRecipients:
    """Greets each new node. A name stays with the identity that it proves, in the keeper's folder.

    Once `names` holds an identity, a node without a name gets no model. Otherwise a member could
    put its identity aside, and leak a copy that names nobody.
    """

    def __init__(self, names: NodeNames, folder: Path) -> None:
        self._given, self._file = names, folder / _FILE
        self._stored: dict[str, str] = {}
        if self._file.exists():
            self._stored = read_json(self._file, "list of nodes")["names"]
        self._identities: dict[int, str] = {}
        self._latest_node: dict[str, int] = {}
        self._next_greeting: dict[int, float] = {}
        self._pauses: dict[int, float] = {}
        self._silent: set[int] = set()

    def of(self, node: int | str) -> str:
        """A node's name, or else the identity that it proved, or else its id."""
        return self._name_of(node) or self._identity_of(node) or str(node)

    def admits(self, node: int | str) -> bool:
        if (identity := self._identity_of(node)) and self._latest_node[identity] != node:
            return False  # the SuperLink lists a killed node for a minute, beside its successor
        return self._name_of(node) is not None or not self._given.has_identities

    def admitted(self, grid: Grid, nodes: Iterable[int], insist: bool = False) -> list[int]:
        """Those of `nodes` that may have a model. With `insist`, silent ones are asked again."""
        nodes, now = list(nodes), time.monotonic()
        due = [
            node
            for node in nodes
            if node not in self._identities
            and (self._next_greeting.get(node, now) <= now or (insist and node in self._silent))
        ]
        answers = greet(grid, due, GREETING_SECONDS) if due else {}
        self._silent = self._silent.union(due) - answers.keys()
        for node in due:
            self._note(node, answers.get(node))
        return [node for node in nodes if self.admits(node)]

    def _note(self, node: int, answer: Answer | None) -> None:
        if answer and answer.identity:
            self._bind(node, answer.identity)
            cause = f"Its identity is {answer.identity}."
        else:
            # A stock node never proves one, so each pause is longer than the last.
            self._pauses[node] = 10 * self._pauses.get(node, GREETING_SECONDS / 10)
            self._next_greeting[node] = time.monotonic() + self._pauses[node]
            cause = f"It proved no identity. {answer.failure if answer else 'It did not answer.'}"
        if self.admits(node):
            logging.getLogger("flwr").info("Node %d is on record as %s.", node, self.of(node))
        else:
            log.warning("Node %d is not in names=, and is sent no model. %s", node, cause)

    def _bind(self, node: int, identity: str) -> None:
        stored = {self._stored[identity]} if identity in self._stored else set()
        names = sorted(self._given.proven_by(node, identity) | stored)
        if len(names) > 1:
            raise FedsealError(
                f"Node {node} would be named both {names[0]} and {names[1]}, by names= or by "
                f"{self._file}. Correct names=. If that file is wrong, so are the keeper's traces: "
                "start with a new keeper."
            )
        if names and not stored:
            self._stored[identity] = names[0]
            write_json(self._file, {"version": 1, "names": self._stored})
        if identity in self._latest_node:
            log.warning(
                "Node %d takes the place of node %d, whose identity it proved. That is right after "
                "a restart. If both are running, give each its own fedseal-dir in --node-config.",
                node,
                self._latest_node[identity],
            )
        self._identities[node], self._latest_node[identity] = identity, node

    def _identity_of(self, node: int | str) -> str | None:
        """A legacy client that is on no grid has a text as its id, and no identity."""
        return self._identities.get(node) if isinstance(node, int) else None

    def _name_of(self, node: int | str) -> str | None:
        return self._stored.get(self._identity_of(node) or "") or self._given.of(node)
