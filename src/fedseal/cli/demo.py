from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import command_line, out
from fedseal.cli.run import train


def demo(
    folder: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="By default a new one in runs/.")
    ] = None,
) -> None:
    """Run both schemes on the embedded sample, verify, and write a report."""
    from fedseal.evidence.verification import verify
    from fedseal.experiment.directory import RunDirectory, export
    from fedseal.experiment.reporting import write_report

    if folder is None:
        folder = next(path for n in count(1) if not (path := Path(f"runs/demo-{n}")).exists())
    robwe, sanitizer = RunDirectory(folder / "robwe"), RunDirectory(folder / "sanitizer")

    def check(title: str, model: Path, run: RunDirectory, client: int) -> None:
        verdict = verify(model, run.key(client), registry=run.registry_file)
        out.print(f"{title}\n  " + "\n  ".join(str(verdict).splitlines()[:2]) + "\n")

    out.print("RobWE: ten clients, two of whom tamper with their slices", style="bold")
    train("demo-robwe", robwe.path, [], resume=True, report=False)
    model = export(robwe.path, 0, folder / "client-0.safetensors")
    check("Client 0's model, with its own key:", model, robwe, 0)
    check("The same model, with client 1's key:", model, robwe, 1)

    out.print("Sanitizer: four clients plant backdoors, two of them with one trigger", style="bold")
    train("demo-sanitizer", sanitizer.path, [], resume=True, report=False)
    check("The sanitised model, by queries alone:", sanitizer.global_model, sanitizer, 0)
    check(
        "The model before relearning, with the same key:", sanitizer.undefended_model, sanitizer, 0
    )

    write_report([robwe, sanitizer], folder / "report.html")
    out.print(f"Report: {folder / 'report.html'}\nNext:")
    out.print(f"  {command_line('trace', model, '--keys', robwe.keys)}")
    out.print(f"  {command_line('attack', robwe.path)}")
