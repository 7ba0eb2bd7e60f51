"""Which number and name each proven identity has. They are kept in members.json."""

from collections.abc import Collection

from fedseal.errors import FedsealError
from fedseal.federation.server import Server
from fedseal.fingerprints.recipients import recipient_name
from fedseal.flower.names import NodeNames
from fedseal.storage import read_json, write_json


class Places:
    """Gives each identity a client's number. A number with a name goes only to that name's node.

    The numbers in `reopened` may be taken by a node that has lost its identity.
    """

    def __init__(self, server: Server, reopened: Collection[int], names: NodeNames) -> None:
        self._server, self._file, self._names = server, server.folder / "members.json", names
        stored = read_json(self._file, "list of members") if self._file.exists() else {}
        self.members: dict[str, int] = stored.get("members", {})
        self._reopened = set(reopened)
        for client, name in stored.get("names", {}).items():
            server.name_client(int(client), name)

    def save(self) -> None:
        names = {c: name for c in sorted(self.members.values()) if (name := self._name_of(c))}
        write_json(self._file, {"members": self.members} | ({"names": names} if names else {}))

    def take(self, node: int, identity: str, wish: object) -> int | None:
        """The number of a node that has proved `identity`, or None if there is no place for it."""
        given, client = self._names.proven_by(node, identity), self.members.get(identity)
        known = None if client is None else self._name_of(client)
        if len(both := sorted(given | ({known} if known else set()))) > 1:
            raise FedsealError(
                f"Node {node} would be named both {both[0]} and {both[1]}, by names= or by what "
                f"{self._server.folder} has on record. Correct names=. If the record is wrong, "
                "so are its traces: start in a new folder, with a new keeper."
            )
        name = both[0] if both else None
        if client is None:
            if (client := self._free_number(name, wish)) is None:
                return None
            self.members = {other: c for other, c in self.members.items() if c != client}
            self.members[identity] = client
        self._reopened.discard(client)
        if name:
            self._server.name_client(client, name)
        return client

    def _free_number(self, name: str | None, wish: object) -> int | None:
        names = {client: self._name_of(client) for client in range(self._server.clients)}
        unused = sorted(names.keys() - self.members.values())
        free = [*unused, *sorted(self._reopened & names.keys() - set(unused))]
        if name and (own := [client for client in free if names[client] == name]):
            return own[0]
        nameless = [client for client in free if names[client] is None]
        awaited = set(self._names.distinct) - set(names.values())
        if not nameless or (name is None and len(nameless) <= len(awaited)):
            return None
        if isinstance(wish, int) and wish in nameless:
            return wish
        # Of several reopened numbers, any but its own would give a node another's history.
        return nameless[0] if nameless[0] in unused or len(nameless) == 1 else None

    def _name_of(self, client: int) -> str | None:
        name = self._server.name_of(client)
        return name and recipient_name(name)
