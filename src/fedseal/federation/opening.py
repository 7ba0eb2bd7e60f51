"""A server of any scheme, from a user's model and keywords."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import nn

from fedseal.data.datasets import from_dataset
from fedseal.default_device import ignores_default_device
from fedseal.errors import FedsealError
from fedseal.federation.averaging import Aggregation
from fedseal.federation.checkpoint import layout_kept_in
from fedseal.federation.keywords import scheme_settings, screening_settings
from fedseal.federation.scheme import Scheme, ServerInputs
from fedseal.federation.server import Server
from fedseal.models.calls import Inputs
from fedseal.registry.keys import Secrets
from fedseal.registry.members import Names
from fedseal.settings import MAX_CLIENTS

GivenNames = Sequence[str] | Mapping[Any, str] | None


@ignores_default_device
def open_server(
    scheme: Scheme[Any],
    model: nn.Module,
    example: Inputs | None = None,
    *,
    clients: int,
    folder: str | os.PathLike[str],
    defence: Any = None,
    head: Sequence[str] | None = None,
    resume: bool = False,
    names: GivenNames = None,
    aggregation: Mapping[str, Any] | None = None,
    seed: int = 0,
    preset: str = "default",
    settings: Mapping[str, Any],
) -> Server:
    """A scheme that needs `defence` data takes its example from that."""
    require_clients(clients)
    own, screening = scheme_settings(scheme, preset, settings), screening_settings(settings)
    clean = from_dataset(defence, "The defence data") if scheme.needs_defence_data else None
    example = example if clean is None else clean.probe()
    scheme.check_task(example, is_classifier=True)
    home = Path(folder)
    layout = layout_kept_in(home, head, lambda chosen: scheme.layout(model, example, chosen, None))
    averaging = Aggregation.checked(aggregation or {})
    secrets = Secrets(home / "keys")
    inputs = ServerInputs(
        model, layout, int(clients), own, secrets, screening, averaging, clean, seed=seed
    )
    server = Server(scheme, inputs, home, resume=resume, names=_by_party(names, clients))
    server.open()
    return server


def require_clients(clients: int) -> None:
    if not isinstance(clients, Integral) or not 1 <= clients <= MAX_CLIENTS:
        raise FedsealError(f"clients must be a whole number from 1 to {MAX_CLIENTS}.")


def _by_party(names: GivenNames, clients: int) -> Names:
    given = dict(names) if isinstance(names, Mapping) else dict(enumerate(names or ()))
    if isinstance(names, str) or not all(p == "server" or p in range(clients) for p in given):
        raise FedsealError(
            f"names is a list of up to {clients} names, or a dict by client number and 'server'."
        )
    return {None if party == "server" else int(party): name for party, name in given.items()}
