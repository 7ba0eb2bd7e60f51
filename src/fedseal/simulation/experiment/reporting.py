"""From run directories to their report."""

from collections.abc import Sequence
from pathlib import Path

from fedseal.simulation.experiment.backdoors import load_trigger
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.loading import to_toml
from fedseal.simulation.report.canvas import png
from fedseal.simulation.report.page import render
from fedseal.simulation.report.panels import PICTURED_CLIENTS, attack_panels
from fedseal.simulation.report.view import RunView
from fedseal.storage import read_json, write_atomically


def view_of(directory: RunDirectory, name: str | None = None) -> RunView:
    summary = directory.summary()
    pictured = [row["id"] for row in summary["clients"] if "target" in row][:PICTURED_CLIENTS]
    true, recovered = (
        {c: load_trigger(file) for c in pictured if (file := directory.trigger(c, found)).exists()}
        for found in (False, True)
    )
    timing, attacks = (
        read_json(file, "run's file") if file.exists() else None
        for file in (directory.timing_file, directory.attacks_file)
    )
    name, settings = name or directory.path.resolve().name, to_toml(directory.experiment())
    return RunView(name, summary, directory.metrics(), settings, timing, attacks, true, recovered)


def write_report(directories: Sequence[RunDirectory], file: Path) -> None:
    names_differ = len({d.path.resolve().name for d in directories}) == len(directories)
    views = [view_of(d, None if names_differ else str(d.path)) for d in directories]
    write_atomically(file, render(views))


def write_attack_plot(directory: RunDirectory) -> None:
    if panels := attack_panels(read_json(directory.attacks_file, "run's file")):
        write_atomically(directory.attacks_plot, png(panels))
