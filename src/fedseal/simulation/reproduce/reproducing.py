"""Reproducing a table or figure of either paper, from its runs to its files."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedseal.default_device import ignores_default_device
from fedseal.simulation.experiment.loading import flattened
from fedseal.simulation.experiment.runner import Progress
from fedseal.simulation.reproduce.study import Study
from fedseal.simulation.reproduce.tables import TABLES
from fedseal.simulation.reproduce.writing import write_results
from fedseal.storage import as_path

log = logging.getLogger("fedseal")


@dataclass(frozen=True)
class Reproduction:
    """What `reproduce` wrote, and what it had to run.

    Attributes:
        markdown: The table beside its published values. The CSV file, and the figure if there
            is anything to draw, have the same name with the suffixes .csv and .png.
        runs: How many runs were still to do when the call began.
        minutes: A rough estimate of the time that those runs take.
        failures: Why some runs failed, each cause once. The table shows their cells as not run.
    """

    markdown: Path
    runs: int
    minutes: float
    failures: tuple[str, ...]


def paper_tables() -> dict[str, str]:
    """List what `reproduce` can run.

    Returns:
        The title of each table and figure, by its name.
    """
    return {name: table.title for name, table in TABLES.items()}


@ignores_default_device
def reproduce(
    table: str,
    *,
    scale: str = "cpu",
    only: str | Sequence[str] = (),
    seeds: int = 1,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] = "results",
    plan: bool = False,
    progress: Progress = lambda *_: None,
) -> Reproduction:
    """Run a table or figure of either paper, and write it beside its published values.

    Finished runs in `out` are not repeated, and tables share the runs that they have in common.

    Args:
        table: One of the names that `paper_tables` lists, such as "robwe-1".
        scale: "smoke", "cpu" or "paper".
        only: Labels of the cells to run, such as "mnist". Labels of one axis add up, and those
            of different axes narrow the choice.
        seeds: How many seeds to repeat each cell over, counted from 0.
        overrides: Values for settings such as "federation.rounds", in every cell.
        out: The folder for the table and its runs.
        plan: Whether to train nothing, and only estimate the time and write what has already run.
        progress: Called with a stage's name, how much of it is done, and its total.

    Returns:
        The table's file, and the causes of failed runs. One that fails, as for a missing data
        set, does not stop the others, so check `failures`.

    Raises:
        FedsealError: The table, scale, label or a setting is unknown, or `out` cannot be written.
    """
    study = Study(table, scale, seeds, dict(flattened(overrides or {})), as_path(out))
    waiting = study.waiting([only] if isinstance(only, str) else only)
    minutes = study.minutes_for(waiting)
    log.info("%d runs to do, in roughly %.0f minutes.", len(waiting), minutes)
    failures = [] if plan else study.run(waiting, progress)
    return Reproduction(write_results(study), len(waiting), minutes, tuple(dict.fromkeys(failures)))
