from pathlib import Path
from typing import Annotated, Any

import typer

from fedseal.cli.console import Overrides, out, print_table, progress
from fedseal.wording import command_line


def run(
    experiment: Annotated[
        str,
        typer.Argument(help="A TOML file, a preset's name, a CSV file, or a folder of CSV files."),
    ],
    folder: Annotated[Path, typer.Option("--out", metavar="DIR", help="The run directory.")],
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column to predict, in CSV files.")
    ] = None,
    overrides: Overrides = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in DIR.")] = False,
) -> None:
    """Simulate a federation, and write its models, keys and report."""
    from fedseal.registry.keys import load_key
    from fedseal.simulation.experiment.directory import RunDirectory

    summary = train(experiment, folder, overrides or [], resume, label=label)
    directory = RunDirectory(folder)
    out.print(f"Report: {directory.report_file}")
    if summary["registry_digest"]:
        is_personal = directory.head(0).exists()
        model = folder / "client-0.safetensors" if is_personal else directory.global_model
        out.print("Next:")
        if is_personal:
            out.print(f"  {command_line('export', folder, '--client', 0, '--out', model)}")
        options = ["--key", directory.key(0), "--registry", directory.registry_file]
        if load_key(directory.key(0)).challenge and ":" in summary["model"]["name"]:
            options += ["--model", summary["model"]["name"]]
        out.print(f"  {command_line('verify', model, *options)}")
    else:
        out.print(
            f"Next, compare it with another run:\n  {command_line('report', folder, 'OTHER')}"
        )


def train(
    experiment: str,
    folder: Path,
    overrides: list[str],
    resume: bool,
    report: bool = True,
    label: str | None = None,
) -> dict[str, Any]:
    from fedseal.simulation.experiment.directory import RunDirectory
    from fedseal.simulation.experiment.loading import load_experiment, parse_overrides
    from fedseal.simulation.experiment.runner import execute, refuse_stored_code
    from fedseal.simulation.report.headlines import headlines

    changes = parse_overrides(overrides) | ({} if label is None else {"data.label": label})
    refuse_stored_code(experiment, folder, changes)
    settings = load_experiment(experiment, changes)
    with progress() as show:
        summary = execute(settings, RunDirectory(folder), resume, progress=show, report=report)
    print_table((line.topic, line.text) for line in headlines(summary))
    return summary
