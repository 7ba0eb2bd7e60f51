"""One table at one scale: which runs it needs, running them, and reading their numbers."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedseal.errors import FedsealError, nearest
from fedseal.records import canonical
from fedseal.simulation.experiment.attacking import sweep
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.reporting import view_of
from fedseal.simulation.experiment.runner import Progress, execute
from fedseal.simulation.experiment.settings import Experiment
from fedseal.simulation.experiment.setup import UserInputs
from fedseal.simulation.report.view import RunView
from fedseal.simulation.reproduce.measures import MEASURES
from fedseal.simulation.reproduce.sizes import rough_seconds, subnet_sizes
from fedseal.simulation.reproduce.tables import PRESETS, SCALES, TABLES, Cell, Row, experiment_of

# Of the schemes' own sections, what each scheme reads.
_READS: dict[str, dict[str, Any]] = {
    "robwe": {"robwe": True, "adversary": True},
    "fedrep": {"robwe": {"refit"}},
    "fedipr": {"robwe": {"bits"}},
    "sanitizer": {"sanitizer": True, "triggers": True, "adversary": True},
    "backdoor": {"sanitizer": {"defence"}, "triggers": True, "adversary": True},
}
_SHARED = ("seed", "precision", "data", "model", "federation", "screening")


def run_name(experiment: Experiment) -> str:
    """The same for experiments that train alike, so that tables share their runs."""
    read = dict.fromkeys(_SHARED, True) | _READS.get(experiment.scheme.name, {})
    settings = experiment.model_dump(mode="json", include=read, exclude_none=True)
    return (
        f"{experiment.scheme.name}-{hashlib.sha256(canonical(settings).encode()).hexdigest()[:12]}"
    )


class Study:
    """The runs of one table, at one scale and over some seeds."""

    def __init__(
        self, name: str, scale: str, seeds: int, overrides: Mapping[str, Any], folder: Path
    ) -> None:
        if name not in TABLES:
            raise FedsealError(f"There is no table '{name}'. {nearest(name, TABLES)}")
        if scale not in SCALES:
            raise FedsealError(f"The scale is one of {', '.join(SCALES)}, not '{scale}'.")
        if seeds < 1:
            raise FedsealError(f"A table needs at least one seed, not {seeds}.")
        if "seed" in overrides:
            raise FedsealError("Seeds count from 0 here. Ask for more with --seeds.")
        self.name, self.scale, self.table, self.folder = name, scale, TABLES[name], folder
        self.seeds, self.overrides = seeds, overrides
        cells = [
            Cell(row, p, seed)
            for row in self.table.rows()
            for p in PRESETS
            for seed in range(seeds)
        ]
        self._experiments = {cell: experiment_of(name, scale, cell, overrides) for cell in cells}
        self._trains = all(MEASURES[measure].of for measure in self.table.measures)

    def directory(self, cell: Cell) -> RunDirectory:
        return RunDirectory(self.folder / "runs" / run_name(self._experiments[cell]))

    def _is_done(self, cell: Cell) -> bool:
        directory = self.directory(cell)
        return (directory.attacks_file if self.table.attacks else directory.summary_file).exists()

    def waiting(self, only: Sequence[str]) -> list[Cell]:
        """A cell for each run still to do. Labels of one axis add up, and different axes narrow."""
        axes = [*self.table.axes.values(), list(PRESETS)]
        known = [label for axis in axes for label in axis]
        for label in only:
            if label not in known:
                raise FedsealError(
                    f"{self.name} has no label '{label}'. It has {', '.join(known)}."
                )
        chosen = [[label for label in axis if label in only] for axis in axes]
        if self.scale == "smoke" and not only:  # a corner of the grid is enough
            chosen[:-1] = [axis[:1] for axis in axes[:-2]] + [[axes[-2][0], axes[-2][-1]]]
        cells = {
            self.directory(cell).path: cell
            for cell in self._experiments
            if all(
                label in some or not some for label, some in zip((*cell.row, cell.preset), chosen)
            )
        }
        return [cell for cell in cells.values() if self._trains and not self._is_done(cell)]

    def minutes_for(self, cells: Sequence[Cell]) -> float:
        return sum(rough_seconds(self._experiments[cell]) for cell in cells) / 60

    def run(self, cells: Sequence[Cell], progress: Progress) -> list[str]:
        """Returns the causes of failures. One missing data set does not stop the other cells."""
        failures = []
        for done, cell in enumerate(cells):
            progress("Runs", done, len(cells))
            directory, experiment = self.directory(cell), self._experiments[cell]
            model = experiment.model.name
            try:
                if not directory.summary_file.exists():
                    if directory.experiment_file.exists():
                        experiment = directory.experiment_with(model)
                    execute(experiment, directory, resume=True, progress=progress, report=False)
                if self.table.attacks:
                    sweep(directory, 0, self.table.attacks, UserInputs(), progress, model)
            except FedsealError as error:
                failures.append(str(error))
        return failures

    def views(self, row: Row, preset: str) -> list[RunView]:
        """The finished runs, in the order of their seeds."""
        cells = (Cell(row, preset, seed) for seed in range(self.seeds))
        name = ", ".join((*row, preset))
        return [view_of(self.directory(cell), name) for cell in cells if self._is_done(cell)]

    def values(self, row: Row, preset: str) -> list[dict[str, Any]]:
        """Each measure, for each seed that has run."""
        if not self._trains:
            return [dict(subnet_sizes(self._experiments[Cell(row, preset, 0)]))]
        readers = {name: MEASURES[name].of for name in self.table.measures}
        return [
            {name: read(run) for name, read in readers.items() if read}
            | {
                "recompressed": run.summary["recompressed"],
                "hardware": run.timing and run.timing["hardware"],
            }
            for run in self.views(row, preset)
        ]
