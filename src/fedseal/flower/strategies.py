"""The strategies that users name, one for each of the two papers."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr.serverapp.strategy import Strategy
from torch import nn

from fedseal.errors import FedsealError
from fedseal.federation.checkpoint import REGISTRY_FILE
from fedseal.federation.opening import require_clients
from fedseal.federation.screening import Screening
from fedseal.federation.signatures import takes_settings
from fedseal.fingerprints.issuing import Fingerprinter
from fedseal.flower.names import NodeNames
from fedseal.flower.strategy import SchemeStrategy
from fedseal.models.calls import Inputs
from fedseal.registry.entries import checked_name
from fedseal.schemes.robwe.server import RobWEServer
from fedseal.schemes.robwe.settings import RobWESettings
from fedseal.schemes.sanitizer.server import Sanitizer
from fedseal.schemes.sanitizer.settings import SanitizerSettings


@takes_settings(RobWESettings, Screening)
class RobWEStrategy(SchemeStrategy):
    """Enrols `clients` nodes, trains `model`'s body with them, and leaves each with its model.

    Args:
        model: The model to start from.
        example: A batch of inputs: a tensor, a tuple or a dict.
        clients: How many clients there are places for.
        folder: Gets the server's key, the registry, members.json and a checkpoint a round.
        strategy: Your own, which samples, averages and evaluates.
        fraction: Without a strategy, the share of the clients that trains in each round.
        seed: Decides who they are.
        patience: How many seconds to wait for a node that is needed.
        founders: Training begins once this many clients have joined, by default all. The rest
            join as they come.
        remove: The numbers of clients who have left.
        replace: The numbers of clients who may register a new key.
        names: The institutions, as a dict by node id, by `node_identity` or by "server".
        head: The names of the private modules, as for `RobWEServer`.
        resume: Whether to go on from the checkpoint in `folder`.
        preset: "default", or "paper" for the published steps in place of the defaults below.
        fingerprints: A keeper, with which each node is sent a body of its own.
            `FingerprintStrategy` also marks other weights that your strategy sends.
        aggregation: The table [aggregation] as a dict. Beside a strategy, only its weighting.
        **settings: Those of [robwe] and [screening].

    Attributes:
        server: The `RobWEServer`, whose `flagged` lists the clients caught tampering.

    Raises:
        FedsealError: A name is not bound to a node, `fraction` or `aggregation` would overrule
            your strategy, or as for `RobWEServer`.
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
        head: Sequence[str] | None = None,
        resume: bool = False,
        preset: str = "default",
        fingerprints: Fingerprinter | None = None,
        aggregation: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        nodes, institutions = _split_names(names, clients)
        if strategy is not None:
            aggregation = {"weighting": "samples", **(aggregation or {})}
            if fraction != 1 or len(aggregation) > 1:
                raise FedsealError(
                    "Your strategy samples and averages, so beside it give no fraction, and of "
                    "aggregation only the weighting."
                )
        self.server = RobWEServer(
            model,
            example,
            clients=clients,
            folder=folder,
            head=head,
            resume=resume,
            preset=preset,
            names=institutions,
            fingerprints=fingerprints,
            aggregation=aggregation,
            **settings,
        )
        super().__init__(
            self.server.exchange(),
            strategy,
            fraction=fraction,
            seed=seed,
            patience=patience,
            founders=founders,
            remove=remove,
            replace=replace,
            names=nodes,
        )


@takes_settings(SanitizerSettings, Screening)
class SanitizerStrategy(SchemeStrategy):
    """Shows each upload to a `Sanitizer` before `strategy` averages it, and relearns at the end.

    Clients may be stock ones. Those with `add_key_delivery` are sent their keys. The others' keys
    stay in `folder`, where members.json says whose each is.

    Args:
        strategy: Your own, which samples, averages and evaluates.
        model: An image classifier, as the clients train it.
        defence: A Dataset of clean (image, label) pairs that no client has, with images in [0, 1].
        clients: How many clients there are.
        folder: Gets every key, the registry, a checkpoint a round and the final model.
        patience: How many seconds to wait for a node that is needed.
        remove: The numbers of clients who have left.
        replace: The numbers of clients whose place a new node may take.
        names: The institutions, as a dict by node id, by `node_identity` or by "server".
        resume: Whether to go on from the checkpoint in `folder`, for `num_rounds` more.
        seed: Decides the server's searches and its relearning, and not the keys.
        preset: "default", or "paper" for the published steps in place of the defaults below.
        **settings: Those of [sanitizer] and [screening].

    Raises:
        FedsealError: A name is not bound to a node, or as for `Sanitizer`.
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
        resume: bool = False,
        seed: int = 0,
        preset: str = "default",
        **settings: Any,
    ) -> None:
        nodes, institutions = _split_names(names, clients)
        if not Path(folder, REGISTRY_FILE).exists():
            # The registry is founded before any node is met, so each name reserves a number.
            institutions |= dict(zip(range(clients), nodes.distinct))
        sanitizer = Sanitizer(
            model,
            defence,
            clients=clients,
            folder=folder,
            resume=resume,
            seed=seed,
            preset=preset,
            names=institutions,
            **settings,
        )
        super().__init__(
            sanitizer.exchange(),
            strategy,
            patience=patience,
            remove=remove,
            replace=replace,
            names=nodes,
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
