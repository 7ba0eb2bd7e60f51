"""How far a long pass over a model has come. It is told to whoever called `reporting`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Report = Callable[[str, int, int], None]
"""Is called with a stage, how much of it is done, and its total."""
_MILLION = 1_000_000
_SHORTEST_REPORTED = 30 * _MILLION

_report: ContextVar[Report | None] = ContextVar("report", default=None)
_stage: ContextVar["_Stage | None"] = ContextVar("stage", default=None)


@contextmanager
def reporting(report: Report | None) -> Iterator[None]:
    """With None, whoever was told before is still told."""
    token = _report.set(report or _report.get())
    try:
        yield
    finally:
        _report.reset(token)


@contextmanager
def stage(name: str, total: int) -> Iterator[None]:
    """Counts `advance` towards a total of values or bytes, and reports it in millions."""
    report = _report.get() if total >= _SHORTEST_REPORTED else None
    own = _Stage(name, total, report) if report else None
    token = _stage.set(own)
    try:
        yield
        if own:
            own.advance(total)
    finally:
        _stage.reset(token)


def advance(amount: int) -> None:
    if current := _stage.get():
        current.advance(amount)


class _Stage:
    def __init__(self, name: str, total: int, report: Report) -> None:
        self._name, self._total, self._report, self._done = name, total, report, 0
        report(name, 0, total // _MILLION)

    def advance(self, amount: int) -> None:
        before, self._done = self._done, min(self._done + amount, self._total)
        if self._done // _MILLION > before // _MILLION:
            self._report(self._name, self._done // _MILLION, self._total // _MILLION)
