"""Run directories of earlier releases: their results, and what binds them when they resume."""

from typing import Any

Tree = dict[str, Any]
_SETTINGS_FOR_UNCLEAR_DATA = ("data.channels", "data.pixel_max")


def upgrade_summary(summary: Tree) -> Tree:
    """The first release had no fingerprints."""
    return summary | {name: summary.get(name, False) for name in ("fingerprints", "own_data")}


def upgrade_attacks(results: Tree) -> Tree:
    """The first release tried no false claims."""
    return results | {"false_claims": results.get("false_claims", [])}


def binding_settings_of_file(settings: Tree) -> Tree:
    """Of the dotted settings in a run's experiment file, those that must stay as they are.

    The first release guessed at data that is now refused as unclear, so its runs may need the
    settings that explain such data. Later checkpoints record these themselves.
    """
    return {
        name: value for name, value in settings.items() if name not in _SETTINGS_FOR_UNCLEAR_DATA
    }


def upgrade_identity(checkpoint: Tree, labels: str, reads_features: bool) -> Tree:
    """The "settings" and "labels" with which a simulation's checkpoint was trained.

    The first release recorded neither, so no setting binds it, and today's `labels` stand in.
    """
    settings = dict(checkpoint.get("settings", {}))
    if reads_features:
        settings.pop("data.size", None)  # it had no effect on features, and is now refused
    return {"settings": settings, "labels": checkpoint.get("labels") or labels}
