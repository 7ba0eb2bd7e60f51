"""The report: one HTML file that needs no other."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedseal.simulation.report import headlines
from fedseal.simulation.report.canvas import Panel, png
from fedseal.simulation.report.headlines import percent
from fedseal.simulation.report.panels import attack_panels, compared, panels_of
from fedseal.simulation.report.view import RunView

_COLUMNS: dict[str, tuple[str, Any]] = {
    "id": ("Client", str),
    "verified": ("Verifies", lambda yes: "yes" if yes else "no"),
    "p_value": ("p", "{:.0e}".format),
    "accuracy": ("Accuracy", percent),
    "loss": ("Loss", "{:.4g}".format),
    "metric": ("Metric", "{:.4g}".format),
    "match_rate": ("Match", percent),
    "slice_match_rate": ("Slice", percent),
    "asr": ("Attack success", percent),
    "wdr": ("WDR", percent),
    "samples": ("Examples", str),
    "uploads": ("Uploads", str),
    "accepted": ("Accepted", str),
}


def _figures(panels: Iterable[Panel]) -> list[tuple[Panel, str]]:
    return [(panel, base64.b64encode(png([panel], titled=False)).decode()) for panel in panels]


def _clients(run: RunView) -> dict[str, Any]:
    rows = run.summary["clients"]
    shown = {n: column for n, column in _COLUMNS.items() if any(r.get(n) is not None for r in rows)}
    return {
        "header": [title for title, _ in shown.values()],
        "rows": [
            ["–" if row.get(name) is None else text(row[name]) for name, (_, text) in shown.items()]
            for row in rows
        ],
    }


def _section(run: RunView) -> dict[str, Any]:
    attacks = run.attacks and {
        "outcome": list(headlines.attack_outcome(run.attacks)),
        "header": headlines.ATTACK_COLUMNS,
        "rows": list(headlines.attack_rows(run.attacks)),
        "figures": _figures(attack_panels(run.attacks)),
    }
    return {
        "run": run,
        "headlines": list(headlines.headlines(run.summary)),
        "figures": _figures(panels_of(run)),
        "clients": _clients(run),
        "attacks": attacks,
    }


def render(runs: Sequence[RunView]) -> str:
    loader = PackageLoader("fedseal.simulation", "report")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return pages.get_template("page.html.jinja").render(
        sections=[_section(run) for run in runs], comparison=_figures(compared(runs))
    )
