"""Experiment files that earlier releases read or wrote."""

from typing import Any


def upgrade_experiment(settings: dict[str, Any]) -> dict[str, Any]:
    """The engine "graphs" was the batched engine, with its steps replayed as CUDA graphs."""
    if settings.get("engine") == "graphs":
        return settings | {"engine": "batched"}
    return settings
