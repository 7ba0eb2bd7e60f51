"""The lines of a keeper's record from before version 3, which had no deliveries."""

from collections.abc import Callable
from typing import Any


def current_entry(entry: dict[str, Any], model_of: Callable[[str], str]) -> dict[str, Any]:
    """Those lines gave a marking's id as `model`. `model_of` finds the hash of its weights."""
    if entry["event"] not in ("issued", "uploaded") or "marking" in entry:
        return entry
    marking = entry["model"]
    if entry["event"] == "uploaded":
        return entry | {"model": model_of(marking), "marking": marking}
    return {
        "event": "delivered",
        "to": entry["to"],
        "round": entry["round"],
        "models": [model_of(marking)],
        "markings": [marking],
    }
