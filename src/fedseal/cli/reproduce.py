from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import Overrides, err, out, print_table, progress
from fedseal.errors import FedsealError


def reproduce(
    table: Annotated[str | None, typer.Argument(help="Without one, they are listed.")] = None,
    scale: Annotated[str, typer.Option(help="smoke, cpu or paper.")] = "cpu",
    only: Annotated[
        list[str] | None, typer.Option(metavar="LABEL", help="Run only cells with this label.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Repeat over this many seeds.")] = 1,
    overrides: Overrides = None,
    folder: Annotated[Path, typer.Option("--out", metavar="DIR")] = Path("results"),
    plan: Annotated[bool, typer.Option("--plan", help="Estimate the time; train nothing.")] = False,
) -> None:
    """Run a table or figure of either paper, beside its published values."""
    from fedseal.simulation.experiment.loading import parse_overrides
    from fedseal.simulation.reproduce.study import Study
    from fedseal.simulation.reproduce.tables import TABLES
    from fedseal.simulation.reproduce.writing import write_results

    if table is None:
        print_table(([name, t.title] for name, t in TABLES.items()), ("Table", "Shows"))
        return
    study = Study(table, scale, seeds, parse_overrides(overrides or []), folder)
    waiting = study.waiting(only or [])
    err.print(f"{len(waiting)} runs to do, in roughly {study.minutes_for(waiting):.0f} minutes.")
    with progress() as show:
        failures = [] if plan else study.run(waiting, show)
    markdown = write_results(study)
    out.print(f"{markdown.read_text(encoding='utf-8')}\nWrote {markdown.with_suffix('.*')}")
    if failures:
        raise FedsealError("\n".join(["Some cells could not run.", *dict.fromkeys(failures)]))
