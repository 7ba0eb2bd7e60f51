from pathlib import Path
from typing import Annotated

import typer

import fedseal
from fedseal.cli.console import Overrides, out, print_table, progress
from fedseal.errors import FedsealError


def reproduce(
    table: Annotated[str | None, typer.Argument(help="Without one, they are listed.")] = None,
    scale: Annotated[str, typer.Option(help="smoke, cpu or paper.")] = "cpu",
    only: Annotated[
        list[str] | None, typer.Option(metavar="LABEL", help="Run only cells with this label.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Repeat over this many seeds.")] = 1,
    overrides: Overrides = None,
    folder: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="Where the runs and tables go.")
    ] = Path("results"),
    plan: Annotated[bool, typer.Option("--plan", help="Estimate the time; train nothing.")] = False,
) -> None:
    """Run a table or figure of either paper, beside its published values."""
    from fedseal.simulation.experiment.loading import parse_overrides

    if table is None:
        print_table(fedseal.paper_tables().items(), ("Table", "Shows"))
        return
    with progress() as show:
        result = fedseal.reproduce(
            table,
            scale=scale,
            only=only or [],
            seeds=seeds,
            overrides=parse_overrides(overrides or []),
            out=folder,
            plan=plan,
            progress=show,
        )
    markdown = result.markdown
    out.print(f"{markdown.read_text(encoding='utf-8')}\nWrote {markdown.with_suffix('.*')}")
    if result.failures:
        raise FedsealError("\n".join(["Some cells could not run.", *result.failures]))
