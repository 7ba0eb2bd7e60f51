"""What every command shares: output, progress, and errors without tracebacks."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import wraps
from typing import Annotated, Any, NoReturn

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeRemainingColumn
from rich.table import Table
from typer.core import TyperGroup

from fedseal.errors import CannotCheck, FedsealError, first_line, refuse_key_text
from fedseal.progress import reporting

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="a.b=VALUE", help="Change one setting.")
]
_PLAIN_EVERY_SECONDS = 10


class _ToConsole(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A run's refusals are in its metrics and its summary, and would drown the progress.
        if record.name != "fedseal.uploads":
            err.print(record.getMessage())


class Commands(TyperGroup):
    """Refuses a key's text among the arguments, before the parser can quote it in an error."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            refuse_key_text(*args)
        except FedsealError as error:
            _fail(f"Error: {error}", "--json" in args)
        return super().parse_args(ctx, args)


def _fail(message: str, as_json: bool) -> NoReturn:
    err.print(message)
    if as_json:
        answer = {"verified": None, "conclusive": None, "p_value": None}
        print_json(answer | {"recipients": None, "error": message})
    raise typer.Exit(2)


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Any failure exits with 2, because 1 means "not verified"."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        log, handler = logging.getLogger("fedseal"), _ToConsole()
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        try:
            return command(**arguments)
        except typer.Exit:
            raise
        except KeyboardInterrupt:
            err.print("Interrupted. Finished rounds are stored: a run goes on with --resume.")
            raise typer.Exit(130) from None
        except CannotCheck as error:
            message = f"COULD NOT CHECK: {error}"
        except FedsealError as error:
            message = f"Error: {error}"
        except Exception as error:  # a user's model or data set may raise anything
            message = f"Error: {first_line(error)}. Called from Python, it gives a traceback."
        finally:
            log.removeHandler(handler)
        _fail(message, bool(arguments.get("as_json")))

    return run


def print_json(content: Any) -> None:
    typer.echo(json.dumps(content))


def print_table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> None:
    table = Table(*header, box=box.SIMPLE, show_header=bool(header))
    for row in rows:
        table.add_row(*row)
    out.print(table, soft_wrap=False)


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Bars on a terminal; in a log, a line now and then. Both give the time left."""
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    stages: dict[str, tuple[TaskID, float, int]] = {}
    last_line = 0.0

    def show(stage: str, done: int, total: int) -> None:
        nonlocal last_line
        now = time.monotonic()
        if stage not in stages:
            stages[stage] = bars.add_task(stage), now, done
        task, began, first = stages[stage]
        if done == 0 or done < bars.tasks[task].completed:  # the same stage of a further run
            task, began, first = stages[stage] = task, now, done
            bars.reset(task)
        bars.update(task, completed=done, total=total)
        if not err.is_terminal and first < done < total and now > last_line + _PLAIN_EVERY_SECONDS:
            left = timedelta(seconds=round((now - began) / (done - first) * (total - done)))
            err.print(f"{stage} {done}/{total}, {left} left")
            last_line = now

    with (
        Progress(
            *columns,
            console=err,
            transient=True,
            disable=not err.is_terminal,
            speed_estimate_period=3600,
        ) as bars,
        reporting(show),
    ):
        yield show
