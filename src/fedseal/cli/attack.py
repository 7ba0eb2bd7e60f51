from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, out, print_json, print_table, progress


def attack(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run.")],
    client: Annotated[int, typer.Option(metavar="ID", help="Whose model is stolen.")] = 0,
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="One attack.")] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:BUILD", help="The run's model, if code of yours builds it."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Try to remove and to forge a run's marks, and say which attacks win."""
    from fedseal.simulation.experiment.attacking import sweep
    from fedseal.simulation.experiment.directory import RunDirectory
    from fedseal.simulation.experiment.reporting import write_attack_plot, write_report
    from fedseal.simulation.experiment.setup import UserInputs
    from fedseal.simulation.report.headlines import ATTACK_COLUMNS, attack_outcome, attack_rows

    directory = RunDirectory(folder)
    with progress() as show:
        results = sweep(directory, client, only or [], UserInputs(), show, model)
    write_attack_plot(directory)
    write_report([directory], directory.report_file)
    if as_json:
        return print_json(results)
    print_table(attack_rows(results), ATTACK_COLUMNS)
    out.print("\n".join(attack_outcome(results)))
    return out.print(f"Plot: {directory.attacks_plot}\nReport: {directory.report_file}")
