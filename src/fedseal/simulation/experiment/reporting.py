"""From run directories to their report."""

import os
from collections.abc import Sequence
from pathlib import Path

from fedseal.default_device import ignores_default_device
from fedseal.errors import FedsealError
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.loading import to_toml
from fedseal.simulation.report.canvas import png
from fedseal.simulation.report.page import render
from fedseal.simulation.report.panels import PICTURED_CLIENTS, attack_panels
from fedseal.simulation.report.view import RunView
from fedseal.storage import as_path, read_json, write_atomically
from fedseal.watermarks.trigger_files import load_trigger


@ignores_default_device
def report(
    runs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str] | None = None,
) -> Path:
    """Write one self-contained HTML report, of a run or of several compared. It holds no key.

    Args:
        runs: The directory of a finished run, or a list of them.
        out: The file to write. By default it goes into the first run's directory, as report.html
            for one run and as comparison.html for several.

    Returns:
        The path of the report.

    Raises:
        FedsealError: A directory holds no finished run, or `out` is not named as a web page.
    """
    folders = [runs] if isinstance(runs, str | os.PathLike) else runs
    directories = [RunDirectory(folder) for folder in folders]
    if not directories:
        raise FedsealError("A report needs a run. Give the directory of at least one.")
    if out is not None:
        file = as_path(out)
    elif len(directories) == 1:
        file = directories[0].report_file
    else:
        file = directories[0].path / "comparison.html"
    if file.suffix.lower() not in (".html", ".htm"):
        raise FedsealError(f"The report is a web page, so name it *.html, not {file.name}.")
    write_report(directories, file)
    return file


def view_of(directory: RunDirectory, name: str | None = None) -> RunView:
    summary = directory.summary()
    pictured = [row["id"] for row in summary["clients"] if "target" in row][:PICTURED_CLIENTS]
    true, recovered = (
        {c: load_trigger(file) for c in pictured if (file := directory.trigger(c, found)).exists()}
        for found in (False, True)
    )
    timing = None
    if directory.timing_file.exists():
        timing = read_json(directory.timing_file, "run's file")
    attacks = directory.attacks()
    name, settings = name or directory.path.resolve().name, to_toml(directory.experiment())
    return RunView(name, summary, directory.metrics(), settings, timing, attacks, true, recovered)


def write_report(directories: Sequence[RunDirectory], file: Path) -> None:
    names_differ = len({d.path.resolve().name for d in directories}) == len(directories)
    views = [view_of(d, None if names_differ else str(d.path)) for d in directories]
    write_atomically(file, render(views))


def write_attack_plot(directory: RunDirectory) -> None:
    attacks = directory.attacks()
    if attacks and (panels := attack_panels(attacks)):
        write_atomically(directory.attacks_plot, png(panels))
