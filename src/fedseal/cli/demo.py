from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import out
from fedseal.cli.demo_parcels import prove_a_leak
from fedseal.cli.run import train
from fedseal.wording import command_line


def demo(
    folder: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="By default a new one in runs/.")
    ] = None,
) -> None:
    """Run both schemes on the embedded sample, verify, and trace and prove leaks."""
    from fedseal.simulation.experiment.directory import RunDirectory, export
    from fedseal.simulation.experiment.reporting import write_report
    from fedseal.verification.verifying import verify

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
    out.print(f"Report: {folder / 'report.html'}\nScores: {folder / 'scores.png'}\nTo try:")
    out.print(f"  {command_line('trace', model, '--keys', robwe.keys)}")
    out.print(f"  {command_line('attack', robwe.path)}\n")
    _trace_leaks(sanitizer.global_model, folder)
    prove_a_leak(sanitizer.global_model, folder / "parcels")


def _trace_leaks(model: Path, folder: Path) -> None:
    from fedseal.fingerprints.issuing import Fingerprinter
    from fedseal.fingerprints.tracing import trace
    from fedseal.simulation.attacks.rounding import rounded
    from fedseal.simulation.report.scores import write_scores
    from fedseal.suspects.opening import open_suspect

    out.print("Fingerprints: twenty clinics each get a copy of the sanitised model", style="bold")
    keeper, weights = (
        Fingerprinter(folder / "fingerprints"),
        dict(open_suspect(model).require_weights()),
    )
    copies = {n: keeper.issue(weights, to=f"clinic-{n}") for n in range(1, 21)}
    suspects = {
        "Clinic 7 leaks its copy in 4 bits": {n: rounded(t, 4) for n, t in copies[7].items()},
        "Clinics 3 and 12 leak the mean of theirs": {
            name: (tensor + copies[12][name]) / 2 for name, tensor in copies[3].items()
        },
    }
    traces = {title: trace(suspect, keeper.folder) for title, suspect in suspects.items()}
    write_scores(traces, folder / "scores.png")
    out.print("\n\n".join(f"{title}:\n{found}" for title, found in traces.items()))
