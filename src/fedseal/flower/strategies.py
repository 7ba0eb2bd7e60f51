"""The strategies that users name, one for each of the two papers."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from flwr.serverapp.strategy import Strategy
from torch import nn

from fedseal.errors import FedsealError
from fedseal.federation.checkpoint import REGISTRY_FILE
from fedseal.flower.names import NodeNames
from fedseal.flower.strategy import SchemeStrategy
from fedseal.loops.checks import require_clients
from fedseal.loops.robwe_server import RobWEServer
from fedseal.loops.sanitizer import Sanitizer
from fedseal.models.calls import Inputs
from fedseal.registry.entries import checked_name


class RobWEStrategy(SchemeStrategy):
    """Enrols `clients` nodes, trains `model`'s body with them, and leaves each with its model.

    Your own `strategy` samples, averages and evaluates. Without one, a seeded `fraction` of the
    clients trains in each round. It waits up to `patience` seconds for a node that it needs.
    Training begins once `founders` clients have joined, and the rest join as they come. The
    clients in `remove` have left, and those in `replace` may register a new key. `names` is a
    dict by node id, by `node_identity` or by "server". Further keywords are those of
    `RobWEServer`, which it keeps as `server`.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Inputs,
        *,
        clients: int,
        folder: str | os.PathLike[str],
        strategy: Strategy | None = None,
        fraction: float = 1.0,
        seed: int = 0,
        patience: float = 600,
        founders: int | None = None,
        remove: Collection[int] = (),
        replace: Collection[int] = (),
        names: Mapping[Any, str] | None = None,
        **settings: Any,
    ) -> None:
        nodes, settings["names"] = _split_names(names, clients)
        if strategy is not None:
            aggregation = {"weighting": "samples", **(settings.get("aggregation") or {})}
            if fraction != 1 or len(aggregation) > 1:
                raise FedsealError(
                    "Your strategy samples and averages, so beside it give no fraction, and of "
                    "aggregation only the weighting."
                )
            settings["aggregation"] = aggregation
        self.server = RobWEServer(model, example, clients=clients, folder=folder, **settings)
        super().__init__(
            self.server._server,
            strategy,
            fraction=fraction,
            seed=seed,
            patience=patience,
            founders=founders,
            remove=remove,
            replace=replace,
            names=nodes,
        )


class SanitizerStrategy(SchemeStrategy):
    """Shows each upload to a `Sanitizer` before `strategy` averages it, and relearns at the end.

    Clients may be stock ones. Those with `add_key_delivery` are sent their keys; the others' stay
    in `folder`, where members.json says whose each is. It waits up to `patience` seconds for
    nodes. The clients in `remove` have left, and a new node may take the place of one in
    `replace`. After a restart it trains `num_rounds` more. `names` is a dict by node id, by
    `node_identity` or by "server". Further keywords are those of `Sanitizer`.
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
        remove: Collection[int] = (),
        replace: Collection[int] = (),
        names: Mapping[Any, str] | None = None,
        **settings: Any,
    ) -> None:
        nodes, settings["names"] = _split_names(names, clients)
        if not Path(folder, REGISTRY_FILE).exists():
            # The registry is founded before any node is met, so each name reserves a number.
            settings["names"] |= dict(zip(range(clients), nodes.distinct))
        server = Sanitizer(model, defence, clients=clients, folder=folder, **settings)._server
        super().__init__(
            server, strategy, patience=patience, remove=remove, replace=replace, names=nodes
        )

    def _rounds_left(self, num_rounds: int) -> int:
        return num_rounds


def _split_names(names: Mapping[Any, str] | None, clients: int) -> tuple[NodeNames, dict[Any, str]]:
    """The nodes' names, and the server's own."""
    require_clients(clients)
    own = {}
    if isinstance(names, Mapping) and "server" in names:
        names = dict(names)
        own["server"] = names.pop("server")
    nodes = NodeNames(names, clients)
    for name in nodes.distinct:
        checked_name(name)
    return nodes, own
