"""Which client each node is. A node's id may change at a restart; the key on its disk does not."""

import logging
import os
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedseal.errors import FedsealError
from fedseal.evidence.registry import is_signed
from fedseal.flower.messages import HELLO, content, greeting, values_in
from fedseal.storage import read_json, write_json

log = logging.getLogger("fedseal")
PAUSE = 1.0


class Roster:
    def __init__(self, folder: Path, clients: int, patience: float, admits_stock: bool) -> None:
        """With `admits_stock`, a node without our handlers is known by its id alone."""
        self._file, self._patience = folder / "members.json", patience
        self.clients, self._admits_stock = clients, admits_stock
        stored = read_json(self._file, "list of members") if self._file.exists() else {}
        self._members: dict[str, int] = stored.get("members", {})
        self._greeted: set[int] = set()
        self._nodes: dict[int, int] = {}

    def identified(self) -> list[int]:
        """The clients who proved a key of their own."""
        return [client for name, client in self._members.items() if not name.startswith("node")]

    def client_at(self, node: int) -> int | None:
        return next((client for client, own in self._nodes.items() if own == node), None)

    def online(self, grid: Grid) -> dict[int, int]:
        """Each connected client's node. Nodes not met before are asked who they are."""
        connected = set(grid.get_node_ids())
        if strangers := sorted(connected - self._greeted):
            self._greet(grid, strangers)
        return {client: node for client, node in self._nodes.items() if node in connected}

    def wait_for(self, grid: Grid, count: int) -> None:
        deadline = time.monotonic() + self._patience
        while (present := len(self.online(grid))) < count:
            if time.monotonic() > deadline:
                raise FedsealError(
                    f"Only {present} of {count} clients connected within {self._patience:g} s. "
                    "Start the others and check their logs, or raise the patience."
                )
            time.sleep(PAUSE)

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
        deadline = time.monotonic() + self._patience
        while True:
            online = self.online(grid)
            asked = {online[c]: c for c in clients if c in online and c not in replies}
            messages = [Message(content_for(c), node, kind) for node, c in asked.items()]
            for node, reply in answered(
                grid.send_and_receive(messages, timeout=timeout), asked
            ).items():
                replies[asked[node]] = reply
            if len(replies) == len(clients) or time.monotonic() > deadline:
                return replies
            time.sleep(PAUSE)

    def _greet(self, grid: Grid, nodes: list[int]) -> None:
        nonce = os.urandom(16)
        hellos = [Message(content(nonce=nonce), node, HELLO) for node in nodes]
        replies = {
            r.metadata.src_node_id: r for r in grid.send_and_receive(hellos, timeout=self._patience)
        }
        met = []
        for node in (node for node in nodes if node in replies):
            said = values_in(replies[node])
            public, signature = said.get("public_key"), said.get("signature")
            is_bytes = isinstance(public, bytes) and isinstance(signature, bytes)
            if is_bytes and is_signed(said["public_key"], greeting(nonce, node), said["signature"]):
                met.append((node, said["public_key"].hex(), said.get("client")))
            elif self._admits_stock:
                met.append((node, f"node {node}", None))
            else:
                log.warning("Node %d did not prove an identity, and is left out for now.", node)
        for node, identity, wish in sorted(met, key=lambda one: one[2] is None):
            self._admit(node, identity, wish)
        write_json(self._file, {"members": self._members})

    def _admit(self, node: int, identity: str, wish: object) -> None:
        self._greeted.add(node)
        if identity not in self._members:
            free = sorted(set(range(self.clients)) - set(self._members.values()))
            if not free:
                log.warning(
                    "Node %d is none of the %d clients, and is left out.", node, self.clients
                )
                return
            self._members[identity] = wish if isinstance(wish, int) and wish in free else free[0]
        self._nodes[self._members[identity]] = node


def answered(replies: Iterable[Message], asked: Collection[int]) -> dict[int, Message]:
    """By node. A dead node's error comes from the SuperLink, and a late reply does not come."""
    good = {
        reply.metadata.src_node_id: reply
        for reply in replies
        if reply.has_content() and reply.metadata.src_node_id in asked
    }
    for node in sorted(set(asked) - set(good)):
        log.warning("Node %d failed, or did not answer in time.", node)
    return good
