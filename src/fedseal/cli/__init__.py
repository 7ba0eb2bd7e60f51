"""The command line. Commands import their work late, so that help appears at once."""

import sys

import typer

from fedseal.cli import attack, demo, export, report, reproduce, run, trace, verify
from fedseal.cli.console import guarded

app = typer.Typer(
    help="Prove who owns, and who helped train, a model made by federated learning.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they print local variables, among them secrets
)
for command in (
    demo.demo,
    run.run,
    export.export,
    verify.verify,
    trace.trace,
    attack.attack,
    report.report,
    reproduce.reproduce,
):
    app.command()(guarded(command))


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="fedseal")
