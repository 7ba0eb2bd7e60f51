"""The head of a federation that the first release began, which recorded it nowhere."""

from typing import Any


def first_release_head(last_weight: str) -> list[str]:
    """That release's default: the module that holds the model's last trained weight."""
    return [last_weight.partition(".parametrizations.")[0].rpartition(".")[0] or last_weight]


def stored_head(
    checkpoint: dict[str, Any] | None, registry_version: int | None, last_weight: str
) -> list[str] | None:
    """The head with which a folder's federation began, or None if the folder does not say."""
    if checkpoint and "head" in checkpoint:
        return checkpoint["head"]
    if checkpoint or registry_version == 1:
        return first_release_head(last_weight)
    return None
