"""A study's results as Markdown, CSV and a figure."""

import csv
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from fedseal.simulation.report.canvas import png
from fedseal.simulation.reproduce.figures import panels_for
from fedseal.simulation.reproduce.measures import MEASURES
from fedseal.simulation.reproduce.study import Study
from fedseal.simulation.reproduce.tables import PRESETS, Row
from fedseal.storage import write_atomically

Found = Mapping[tuple[Row, str], list[dict[str, Any]]]
"""For a row and a preset, the values of each seed."""
NOT_RUN = "not run"


def write_results(study: Study) -> Path:
    """Returns the Markdown file. The others have the same name."""
    table, markdown = study.table, study.folder / f"{study.name}-{study.scale}.md"
    found = {(row, preset): study.values(row, preset) for row in table.rows() for preset in PRESETS}
    write_atomically(markdown, "\n".join(_markdown(study, found)) + "\n")
    write_atomically(markdown.with_suffix(".csv"), _csv(study, found))
    numbers = {}
    for (row, preset), seeds in found.items():
        for measure in table.measures:
            if values := _values(seeds, measure):
                numbers[row, measure, preset] = fmean(values) * _unit(measure)
            if isinstance(published := table.published_value(measure, row), float):
                numbers[row, measure, "published"] = published
    if panels := panels_for(study, numbers):
        write_atomically(markdown.with_suffix(".png"), png(panels))
    return markdown


def _unit(measure: str) -> int:
    return 100 if MEASURES[measure].is_rate else 1


def _values(seeds: list[dict[str, Any]], measure: str) -> list[float]:
    return [seed[measure] for seed in seeds if seed[measure] is not None]


def _cell(seeds: list[dict[str, Any]], measure: str) -> str:
    values = [value * _unit(measure) for value in _values(seeds, measure)]
    if not values:
        return "–" if seeds else NOT_RUN
    digits = 1 if MEASURES[measure].is_rate or fmean(values) > 10 else 2
    spread = f" ({min(values):.{digits}f}–{max(values):.{digits}f})" if len(values) > 1 else ""
    note = " (JPEG)" if seeds[0].get("recompressed") else ""
    return f"{fmean(values):.{digits}f}{spread}{note}"


def _published(study: Study, measure: str, row: Row) -> str:
    value = study.table.published_value(measure, row)
    return f"{value:g}" if isinstance(value, float) else value or "–"


def _markdown(study: Study, found: Found) -> Iterator[str]:
    table = study.table
    hardware = sorted(
        {seed.get("hardware") or "" for seeds in found.values() for seed in seeds} - {""}
    )
    changes = "".join(f" --set {name}={value}" for name, value in study.overrides.items())
    yield f"# {table.title}\n"
    yield (
        f"`fedseal reproduce {study.name} --scale {study.scale} --seeds {study.seeds}{changes}`"
        + (f", on {' and '.join(hardware)}." if hardware else ".")
    )
    yield (
        f"Rates are percentages, and brackets hold the range over seeds. {table.note}".strip()
        + "\n"
    )
    yield f"Each cell gives: {' / '.join(MEASURES[measure].title for measure in table.measures)}.\n"
    header = [*table.axes, "published", "`paper` preset", "default"]
    yield f"| {' | '.join(header)} |\n|{'---|' * len(header)}"
    for row in table.rows():
        cells = [" / ".join(_published(study, measure, row) for measure in table.measures)]
        for seeds in (found[row, preset] for preset in PRESETS):
            cells.append(" / ".join(_cell(seeds, m) for m in table.measures) if seeds else NOT_RUN)
        yield f"| {' | '.join((*row, *cells))} |"


def _csv(study: Study, found: Found) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    ours = [f"{preset}_{part}" for preset in PRESETS for part in ("mean", "deviation", "seeds")]
    ranges = [f"{preset}_{end}" for preset in PRESETS for end in ("least", "most")]
    writer.writerow(
        [*study.table.axes, "measure", "unit", "published", *ours, "recompressed", *ranges]
    )
    for row in study.table.rows():
        for measure in study.table.measures:
            line: list[Any] = [*row, measure, "%" if MEASURES[measure].is_rate else ""]
            line.append(study.table.published_value(measure, row))
            ends: list[Any] = []
            for preset in PRESETS:
                values = [value * _unit(measure) for value in _values(found[row, preset], measure)]
                ends += [min(values, default=""), max(values, default="")]
                line += [
                    fmean(values) if values else "",
                    stdev(values) if values[1:] else "",
                    len(values),
                ]
            lossy = any(
                seed.get("recompressed") for preset in PRESETS for seed in found[row, preset]
            )
            writer.writerow([*line, lossy, *ends])
    return text.getvalue()
