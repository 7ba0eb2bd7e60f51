"""A table's figure, from whichever of its cells have run."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby

from matplotlib.axes import Axes

from fedseal.registry.keys import load_key
from fedseal.simulation.report import charts
from fedseal.simulation.report.canvas import Panel
from fedseal.simulation.report.panels import CURVES, attack_panels
from fedseal.simulation.report.view import RunView
from fedseal.simulation.reproduce.measures import MEASURES
from fedseal.simulation.reproduce.study import Study
from fedseal.simulation.reproduce.tables import PRESETS, Cell, Row

Numbers = Mapping[tuple[Row, str, str], float]
"""By row, measure, and "published" or a preset."""
_MOST_PANELS = 24


def panels_for(study: Study, numbers: Numbers) -> list[Panel]:
    if study.table.figure == "lines":
        return list(_line_panels(study, numbers))[:_MOST_PANELS]
    return [
        panel
        for row in study.table.rows()
        for preset in PRESETS
        for run in study.views(row, preset)[:1]
        for panel in _run_panels(study, Cell(row, preset, 0), run)
    ]


def _run_panels(study: Study, cell: Cell, run: RunView) -> list[Panel]:
    kind = study.table.figure
    if kind == "attacks":
        return [
            Panel(f"{run.name}: {p.title}", "", p.draw) for p in attack_panels(run.attacks or {})
        ]
    if kind == "pictures":
        clients = list(run.true_triggers)
        rows = charts.trigger_rows(run, clients)
        keys = [load_key(study.directory(cell).key(client)) for client in clients]
        # An environment is part of a key's secret, unless anyone can derive_secret the key anyway.
        if all(key.research for key in keys):
            rows["environment"] = [key.challenge.environment() for key in keys if key.challenge]
        return [Panel(run.name, "", partial(charts.pictures, rows=rows, columns=clients))]
    if kind == "curves":
        lines = {label: (run, metric) for metric, label in CURVES.items() if metric != "accuracy"}
        return [Panel(run.name, "", partial(charts.curves, lines=lines))]
    chart = charts.keys_against_models if kind == "heat" else charts.quantiles
    return [Panel(run.name, "", partial(chart, run=run))]


def _line_panels(study: Study, numbers: Numbers) -> Iterator[Panel]:
    for measure in study.table.measures:
        for group, members in groupby(study.table.rows(), lambda row: row[:-1]):
            rows = list(members)
            if any((row, measure, preset) in numbers for row in rows for preset in PRESETS):
                draw = partial(_lines, rows=rows, measure=measure, numbers=numbers)
                yield Panel(", ".join(group), "", draw)


def _lines(axes: Axes, rows: list[Row], measure: str, numbers: Numbers) -> None:
    labels = [row[-1] for row in rows]
    # Labels that begin with a number are placed by it, so that linear growth looks linear.
    counts = [label.partition("-")[0].rstrip("%") for label in labels]
    is_numeric = all(count.isdigit() for count in counts)
    places = list(map(int, counts)) if is_numeric else list(range(len(rows)))
    for colour, (source, marker) in enumerate(
        (("published", "x"), ("paper", "s"), ("default", "o"))
    ):
        values = [numbers.get((row, measure, source), math.nan) for row in rows]
        if not all(map(math.isnan, values)):
            line = "-" if is_numeric else ""
            axes.plot(
                places, values, marker=marker, linestyle=line, color=f"C{colour}", label=source
            )
    axes.set_xticks(places, labels, rotation=15)
    axes.set_ylabel(MEASURES[measure].title)
    axes.legend()
