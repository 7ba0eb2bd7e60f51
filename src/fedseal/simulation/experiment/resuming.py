"""What a checkpoint records of its run, so that it is never resumed as another."""

import hashlib
import re
from typing import Any

from fedseal.errors import FedsealError
from fedseal.migrations.runs import upgrade_identity
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.loading import fixed_settings
from fedseal.simulation.experiment.setup import SimulationSetup

_MAY_BE_PATHS = ("data.source", "model.name", "triggers.files")


def identity_of(setup: SimulationSetup) -> dict[str, Any]:
    """Files may move, so their paths are left out, and the labels stand for the data."""
    settings = {
        name: value
        for name, value in fixed_settings(setup.experiment).items()
        if name not in _MAY_BE_PATHS or not re.search(r"[/\\]", str(value))
    }
    labels = hashlib.sha256(repr(setup.corpus.class_names).encode())
    for share in setup.shares:
        labels.update(repr(share.labels.tolist()).encode())
    # Other scales or categories would give the inputs a new meaning.
    if table := setup.corpus.table:
        labels.update(table.to_bytes())
    return {"settings": settings, "labels": labels.hexdigest()}


def require_resumable(directory: RunDirectory, setup: SimulationSetup) -> None:
    """Refuses a checkpoint that was trained with other settings, data or clients."""
    state, experiment = directory.checkpoint(), setup.experiment
    if not state:
        return
    remedy = "Its checkpoint was trained with the former. Put them back"
    labels = identity_of(setup)["labels"]
    reads_features = experiment.data.kind == "features" or len(setup.blueprint.shape) == 1
    before = upgrade_identity(state, labels, reads_features)
    directory.require_settings(before["settings"], experiment, remedy)
    if before["labels"] != labels:
        raise FedsealError(
            f"Cannot resume {directory.path}: the clients' labels or classes, or a table's "
            "columns, are not those on which its checkpoint was trained. Restore the data, or "
            "start in a new folder."
        )
    if len(state.get("clients", ())) != len(setup.shares):
        raise FedsealError(f"The checkpoint in {directory.path} is from another run.")
    if (done := state["server"]["round"]) > experiment.federation.rounds:
        raise FedsealError(
            f"{directory.path} has already trained {done} rounds, so federation.rounds cannot be "
            f"{experiment.federation.rounds}."
        )
