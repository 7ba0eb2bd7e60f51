"""The tables as data, and the experiment behind each cell."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

from fedseal.settings import Settings
from fedseal.simulation.experiment.loading import load_experiment, merged
from fedseal.simulation.experiment.settings import Experiment

SCALES = ("smoke", "cpu", "paper")
PRESETS = ("paper", "default")
Row = tuple[str, ...]


class Table(Settings):
    title: str
    axes: dict[str, list[str]]
    measures: list[str]
    figure: Literal["lines", "heat", "curves", "qq", "attacks", "pictures"] = "lines"
    attacks: list[str] = []
    published: dict[str, dict[str, list[float | str]]] = {}
    """For each measure, and each row's labels but the last, the values along the last axis."""
    note: str = ""

    def rows(self) -> Iterator[Row]:
        return product(*self.axes.values())

    def published_value(self, measure: str, row: Row) -> float | str | None:
        values = self.published.get(measure, {}).get(" + ".join(row[:-1]))
        return values[list(self.axes.values())[-1].index(row[-1])] if values else None


@dataclass(frozen=True)
class Cell:
    row: Row
    preset: str
    seed: int


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))


TABLES = {name: Table.checked(content) for name, content in _read("tables.toml").items()}
_RULES = _read("labels.toml")


def experiment_of(table: str, scale: str, cell: Cell, overrides: Mapping[str, Any]) -> Experiment:
    labels = {table, f"{table.partition('-')[0]} tables", f"{scale} scale", *cell.row}
    applying = [settings for rule, settings in _RULES.items() if labels >= set(rule.split(" + "))]
    own = {"seed": cell.seed, "scheme": {"preset": cell.preset, "research_keys": True}}
    return load_experiment(merged(own, *applying), overrides)
