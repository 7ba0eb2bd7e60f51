"""The settings that follow from the data, where that is a table."""

from pathlib import Path
from typing import Any

from fedseal.simulation.data.tables.listing import find_tables
from fedseal.simulation.experiment.settings import Experiment

_DEFAULTS = {
    "data.partition": "iid",
    "model.name": "tabular",
    "federation.clients": 4,
    "federation.fraction": 1.0,
    "federation.rounds": 20,
    "federation.head_epochs": 2,
    "federation.batch_size": 32,
    "federation.lr": 0.02,
}


def table_defaults(given: Experiment) -> dict[str, Any]:
    """By dotted name. A stored run states them all, and so opens without its files."""
    if given.data.label is None:
        return {}
    source = Path(given.data.source)
    is_stated = "partition" in given.data.model_fields_set
    if not source.is_dir() or (is_stated and "clients" in given.federation.model_fields_set):
        return _DEFAULTS
    clients = len(find_tables(source).clients)
    if clients == 1 and given.data.partition != "folders":
        return _DEFAULTS
    return _DEFAULTS | {"data.partition": "folders", "federation.clients": clients}
