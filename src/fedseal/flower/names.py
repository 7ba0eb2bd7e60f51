"""Names for nodes. Each is bound to something that no other node can claim."""

import re
from collections.abc import Mapping
from typing import Any

from fedseal.errors import FedsealError
from fedseal.fingerprints.recipients import recipient_name

_PUBLIC_KEY, _NODE_ID = re.compile(r"[0-9a-f]{64}"), re.compile(r"[0-9]{1,20}")


class NodeNames:
    """Names by node id, which the SuperLink assigns, or by the public key that a node proves.

    Numbers below `clients` are refused, because they are meant as clients' numbers. Nodes get
    those in the order of their ids, or by asking for them.
    """

    def __init__(self, names: Mapping[Any, str] | None = None, clients: int = 1) -> None:
        self._names: dict[str, str] = {}
        self._clients = clients
        self.add({} if names is None else names)

    def add(self, names: Mapping[Any, str]) -> None:
        for key in names if isinstance(names, Mapping) else ():
            if not _NODE_ID.fullmatch(str(key)) and not _PUBLIC_KEY.fullmatch(str(key)):
                raise FedsealError(
                    f"The key {str(key)[:80]!r} in names is neither a node's id nor the 64 "
                    "lower-case hexadecimal digits of its fedseal.flower.node_identity(). "
                    "Give names={NODE_ID: NAME}, or an identity in place of the id."
                )
        if not isinstance(names, Mapping) or any(map(self._is_clients_number, names)):
            raise FedsealError(
                "On Flower, a place in a list or a client's number does not say which node is "
                "meant, and a leak could be traced to the wrong name. Give names={NODE_ID: NAME}. "
                "A key may also be a node's fedseal.flower.node_identity()."
            )
        for identity, given in names.items():
            name = recipient_name(given)
            if (earlier := self._names.setdefault(str(identity), name)) != name:
                raise FedsealError(f"One node is named both {earlier} and {name}. Keep one.")

    def _is_clients_number(self, key: object) -> bool:
        return bool(_NODE_ID.fullmatch(str(key))) and int(str(key)) < self._clients

    @property
    def distinct(self) -> list[str]:
        """The names in the order given, each once."""
        return list(dict.fromkeys(self._names.values()))

    @property
    def has_identities(self) -> bool:
        return any(map(_PUBLIC_KEY.fullmatch, self._names))

    def of(self, node: int | str) -> str | None:
        """The name given for a node's id."""
        return self._names.get(str(node))

    def proven_by(self, node: int, identity: str) -> set[str]:
        """The names given for a node's id and for the key that it has proved."""
        return {self._names[own] for own in (str(node), identity) if own in self._names}
