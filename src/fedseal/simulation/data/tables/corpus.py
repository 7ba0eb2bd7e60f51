"""From CSV files to training and test examples, and the encoding that made them."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedseal.data.examples import Examples, from_tensors
from fedseal.data.tables.cells import cleaned, is_blank, loosely
from fedseal.data.tables.encoding import CategoryColumn, NumberColumn, TableEncoding
from fedseal.data.tables.files import read_sheet
from fedseal.data.tables.sheet import Sheet
from fedseal.errors import FedsealError, nearest
from fedseal.simulation.data.corpus import Corpus
from fedseal.simulation.data.reading import Reading
from fedseal.simulation.data.tables.categories import fit_categories
from fedseal.simulation.data.tables.kinds import Column, Kind, kind_of_input, kind_of_label
from fedseal.simulation.data.tables.listing import TableFiles, find_tables
from fedseal.simulation.data.tables.numbers import fit_numbers
from fedseal.wording import some_of

log = logging.getLogger("fedseal")

_HELD_OUT = 6
_MAX_INPUTS = 1 << 30
_SETTINGS = {"numbers": Kind.NUMBERS, "categories": Kind.CATEGORIES, "ignore": Kind.IGNORED}


def read_tables(source: Path, reading: Reading, by_client: bool, device: str = "cpu") -> Corpus:
    files = find_tables(source)
    paths = [*(path for own in files.clients.values() for path in own), *files.test]
    sheets = [_labelled_rows(path, reading) for path in paths]
    columns = {
        key: Column(key, [sheet for sheet in sheets if key in sheet.titles])
        for key in sorted(set().union(*(sheet.titles for sheet in sheets)))
    }
    declared = _declared_kinds(columns, reading)
    labels = columns.pop(_key(reading.label or ""))
    classes = _classes(labels, declared.get(labels.key))
    if files.test:
        trains = [np.full(len(s.cells), path not in files.test) for path, s in zip(paths, sheets)]
    else:
        trains = [_training_rows(sheet, classes) for sheet in sheets]
    is_trained = torch.from_numpy(np.concatenate(trains))
    if is_trained.all():
        raise FedsealError(
            f"{source} has too few rows. Every sixth of a class in a file is held out for the "
            "test, and that leaves none. Bring more, or add a test.csv."
        )
    encoding = TableEncoding(
        columns=_input_columns(columns, declared, sheets, trains, reading),
        label=classes or fit_numbers(labels, trains, reading.uneven_scales == "keep"),
    )
    if len(is_trained) * encoding.width > _MAX_INPUTS:
        raise FedsealError(
            f"{len(is_trained):,} rows of {encoding.width:,} inputs are past the limit of "
            f"{_MAX_INPUTS:,} values. List columns with many categories in data.ignore."
        )
    _log_roles(files, encoding, by_client)
    inputs = torch.from_numpy(np.concatenate([encoding.inputs(sheet) for sheet in sheets]))
    targets = torch.cat([_targets(encoding.label, sheet) for sheet in sheets])
    train, test = (
        _examples(inputs[rows].to(device), targets[rows]) for rows in (is_trained, ~is_trained)
    )
    trained_in = {path: int(own.sum()) for path, own in zip(paths, trains)}
    sizes = [sum(trained_in[path] for path in own) for own in files.clients.values()]
    is_divided = by_client and source.is_dir()
    return Corpus(
        train,
        test,
        list(classes.categories) if classes else [],
        list(torch.arange(len(train)).split(sizes)) if is_divided else None,
        table=encoding,
        owner_names=list(files.clients) if is_divided else None,
    )


def _key(name: str) -> str:
    return loosely(cleaned(name))


def _labelled_rows(path: Path, reading: Reading) -> Sheet:
    label = reading.label or ""
    sheet = replace(read_sheet(path, [cleaned(label)] if label else []), decimal=reading.decimal)
    cells = sheet.cells[_key(label)]
    # Among declared classes, NA may be North America.
    is_declared = _key(label) in map(_key, reading.categories or ())
    lacking = cells == "" if is_declared else cells.map(is_blank).astype(bool)
    if lacking.all():
        raise FedsealError(
            f"{path} has no value in the column {label!r}. Fill it in, or move the file away."
        )
    if lacking.any():
        log.warning(
            "%s rows have no label, and are left out: %s.",
            f"{lacking.sum():,}",
            sheet.place_of(_key(label), cells[lacking].iloc[0]),
        )
    return sheet.rows(~lacking)


def _declared_kinds(columns: dict[str, Column], reading: Reading) -> dict[str, Kind]:
    declared: dict[str, Kind] = {}
    for setting, kind in _SETTINGS.items():
        for name in getattr(reading, setting) or ():
            if _key(name) not in columns:
                raise FedsealError(
                    f"data.{setting} names {name!r}, which is no column. "
                    + nearest(name, [column.name for column in columns.values()])
                )
            if declared.setdefault(_key(name), kind) != kind:
                raise FedsealError(
                    f"List {name!r} in only one of data.numbers, data.categories and data.ignore."
                )
    return declared


def _classes(labels: Column, declared: Kind | None) -> CategoryColumn | None:
    """None where the label is a number to predict."""
    if declared == Kind.IGNORED:
        raise FedsealError(f"{labels.name!r} is the column to predict. Take it from data.ignore.")
    if (declared or kind_of_label(labels)) == Kind.NUMBERS:
        return None
    classes = fit_categories(labels, bool(declared), is_label=True)
    if classes.width < 2:
        raise FedsealError(f"All rows have the same {labels.name!r}, so there is nothing to learn.")
    return classes


def _training_rows(sheet: Sheet, classes: CategoryColumn | None) -> np.ndarray:
    """Rows are counted by class, so that the test gets its share whatever their order."""
    groups = pd.Series(classes.positions(sheet) if classes else np.zeros(len(sheet.cells)))
    return np.asarray(groups.groupby(groups).cumcount() % _HELD_OUT != _HELD_OUT - 1)


def _input_columns(
    columns: dict[str, Column],
    declared: dict[str, Kind],
    sheets: list[Sheet],
    trains: list[np.ndarray],
    reading: Reading,
) -> tuple[NumberColumn | CategoryColumn, ...]:
    fitted: list[NumberColumn | CategoryColumn] = []
    names = defaultdict(list)
    for key, column in columns.items():
        kind = declared.get(key) or kind_of_input(column)
        names[kind].append(repr(column.name))
        if kind not in (Kind.NUMBERS, Kind.CATEGORIES):
            continue
        if lacking := next((sheet for sheet in sheets if key not in sheet.titles), None):
            own = [title for k, title in lacking.titles.items() if k not in column.sheets[0].titles]
            renamed = (
                f" It has {some_of(list(map(repr, own)))}, which that file lacks." if own else ""
            )
            raise FedsealError(
                f"{lacking.name} lacks the column {column.name!r} of {column.sheets[0].name}."
                f"{renamed} Give all files the same columns, with empty cells where nothing is "
                "known, or list the column in data.ignore."
            )
        if kind == Kind.NUMBERS:
            fitted.append(fit_numbers(column, trains, reading.uneven_scales == "keep"))
        else:
            fitted.append(fit_categories(column, key in declared, is_label=False))
    for kind in (kind for kind in Kind if kind in names):
        if kind in (Kind.NUMBERS, Kind.CATEGORIES):
            log.info("Columns of %s: %s.", kind.value, some_of(names[kind], 30))
        else:
            log.warning("Columns left out (%s): %s.", kind.value, some_of(names[kind], 30))
    if not any(column.width for column in fitted):
        raise FedsealError(
            f"{sheets[0].name} has no column to learn from. To use one that was left out, list it "
            "in data.numbers or data.categories."
        )
    return tuple(fitted)


def _log_roles(files: TableFiles, encoding: TableEncoding, by_client: bool) -> None:
    if by_client:
        clients = [f"{number} is {name}" for number, name in enumerate(files.clients)]
        log.info("Client %s.", some_of(clients, 30))
    if files.test:
        log.info("The test set is %s.", some_of(list(map(str, files.test))))
    if encoding.predicts_number:
        log.info(
            "%r is a number to predict. The loss is its squared error once standardised, and the "
            "metric is R².",
            encoding.label.name,
        )


def _targets(label: NumberColumn | CategoryColumn, sheet: Sheet) -> Tensor:
    if isinstance(label, CategoryColumn):
        return torch.tensor(label.positions(sheet))
    values, key = label.standardised(sheet), loosely(label.name)
    if np.isnan(values).any():
        text = sheet.cells[key][np.isnan(values)].iloc[0]
        raise FedsealError(f"{sheet.place_of(key, text)}. Write a number, or leave the cell empty.")
    return torch.tensor(values, dtype=torch.float32)[:, None]


def _examples(inputs: Tensor, targets: Tensor) -> Examples:
    if not targets.is_floating_point():
        return from_tensors(inputs, targets)
    return Examples(
        torch.zeros(len(inputs), dtype=torch.long),
        lambda positions: inputs[positions],
        fetch_pairs=lambda positions: (inputs[positions], targets[positions]),
    )
