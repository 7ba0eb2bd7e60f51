"""A server's checkpoint. The first release stored less in it, and in its loops only the half."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

State = dict[str, Any]


def upgrade_checkpoint(stored: State) -> State:
    """The checkpoint with the server half's state under "server"."""
    return stored if "server" in stored else {"server": stored}


def complete_checkpoint(
    state: State, federation: bytes, clients: int, weights: Mapping[str, Tensor]
) -> State:
    """Fill in what the first release left out, from the server that resumes.

    Beside an outside aggregator it stored no model. `weights` then stands in, and "has_model" is
    false. Its clients were always sent the frozen tensors, so each is taken to lack them.
    """
    half = {"flagged": [], "moments": {}, "weights": weights} | state["server"]
    if "searches" in half:
        half["searches"] = [(client, _upgrade_search(own)) for client, own in half["searches"]]
        half.setdefault("locations", [])  # releases up to 0.3.0 located triggers at the end
    left_out = {"federation": federation.hex(), "lacking_frozen": list(range(clients))}
    return left_out | state | {"server": half, "has_model": "weights" in state["server"]}


def _upgrade_search(search: State) -> State:
    """Sanitizer's search had `lift` and no `excess`. Its gain is the nearest thing to that."""
    current = {name: value for name, value in search.items() if name != "lift"}
    return {"excess": search["gain"].clone()} | current


def frozen_tensors_in(state: State | None) -> dict[str, Tensor]:
    """The first release had no file of frozen tensors, and kept them among the model's."""
    return state["server"].get("weights", {}) if state else {}
