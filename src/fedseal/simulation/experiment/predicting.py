"""Applies a model that was trained on tables to rows in the user's own columns and units."""

import json
import logging
import os
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fedseal.data.tables.cells import loosely
from fedseal.data.tables.encoding import MOST_DEVIATIONS, NumberColumn, TableEncoding
from fedseal.data.tables.files import read_sheet, sheet_of_frame, write_table
from fedseal.data.tables.sheet import Sheet
from fedseal.default_device import ignores_default_device
from fedseal.errors import FedsealError
from fedseal.models import weights as model_weights
from fedseal.models.build import BUILT_IN
from fedseal.storage import as_path, read_bytes, require_known_version, tensors_from_bytes
from fedseal.suspects.building import build_model

log = logging.getLogger("fedseal")
_ROWS_AT_ONCE = 4096


@ignores_default_device
def predict(
    file: str | os.PathLike[str],
    table: str | os.PathLike[str] | pd.DataFrame,
    *,
    out: str | os.PathLike[str] | None = None,
    model: nn.Module | str | None = None,
    decimal: str | None = None,
) -> pd.DataFrame:
    """Apply a model that was trained on CSV files to a table with the same columns.

    Args:
        file: The model, as `export` wrote it. It holds the columns' scales and categories.
        table: A CSV file or a DataFrame, in the units of the training files. Its columns may be
            in any order, and others among them are not given to the model.
        out: A new CSV file to write the result to.
        model: A module, or a name such as "net.py:build". It is needed if the run's model was not
            built in.
        decimal: "." or ",", if the table's own cells leave open what 1,234 means.

    Returns:
        The table, with a further column such as "predicted outcome" that holds the class or the
        number. For classes, a column such as "p(yes)" gives the probability of each. The cells of
        a file come back as text, without its empty rows.

    Raises:
        FedsealError: The file is not such a model, `out` exists, a column is missing, or a cell is
            unclear or holds an unknown category.
    """
    if decimal not in (None, ".", ","):
        raise FedsealError("The decimal mark is '.' or ','.")
    if out is not None and as_path(out).exists():
        raise FedsealError(f"{out} exists. Choose a new file.")
    network, encoding = _load(file, model)
    if isinstance(table, pd.DataFrame):
        sheet = sheet_of_frame(table)
    else:
        sheet = read_sheet(as_path(table), [column.name for column in encoding.columns])
        table = sheet.cells.rename(columns=sheet.titles).reset_index(drop=True)
    if table.empty:
        raise FedsealError("The table is empty.")
    sheet = replace(sheet, decimal=decimal)
    inputs = torch.from_numpy(encoding.inputs(sheet))
    _warn_of_far_values(sheet, encoding)
    scores = model_weights.predict(network, inputs.split(_ROWS_AT_ONCE)).cpu().double()
    result = table.assign(**_answers(scores, encoding))
    if out is not None:
        write_table(as_path(out), result, like=sheet)
    return result


def _answers(scores: Tensor, encoding: TableEncoding) -> dict[str, np.ndarray]:
    label, title = encoding.label, f"predicted {encoding.label.name}"
    if isinstance(label, NumberColumn):
        return {title: scores[:, 0].numpy() * label.deviation + label.mean}
    names = pd.Index(label.categories)
    numbers = pd.to_numeric(names, errors="coerce")
    classes = numbers if numbers.is_unique and not numbers.hasnans else names
    chances = {f"p({name})": own for name, own in zip(names, scores.softmax(1).numpy().T)}
    return {title: classes[scores.argmax(1).numpy()].to_numpy()} | chances


def _warn_of_far_values(sheet: Sheet, encoding: TableEncoding) -> None:
    for column in encoding.columns:
        if isinstance(column, NumberColumn):
            key, is_far = loosely(column.name), abs(column.standardised(sheet)) > MOST_DEVIATIONS
            if is_far.any():
                log.warning(
                    "%s, where training had about %.4g. Check the unit. Values so far out are "
                    "clipped, and the column has %d.",
                    sheet.place_of(key, sheet.cells[key][is_far].iloc[0]),
                    column.mean,
                    is_far.sum(),
                )


def _load(file: str | os.PathLike[str], model: Any) -> tuple[nn.Module, TableEncoding]:
    path = as_path(file)
    weights, about = tensors_from_bytes(read_bytes(path, "model"), str(path))
    if not isinstance(about.get("table"), dict):
        raise FedsealError(
            f"{path} holds no columns. Give a model that `fedseal export` wrote, from a run on CSV "
            "files."
        )
    require_known_version(about["table"].get("version"), str(path))
    encoding = TableEncoding.from_bytes(json.dumps(about["table"]).encode())
    if model is None:
        # A file never chooses what is imported, so only a built-in name in it is obeyed.
        model = str(about["model"].get("name")) if isinstance(about.get("model"), dict) else ""
        if model not in BUILT_IN:
            raise FedsealError(f"{path} holds the weights of your own model. Pass it as model=.")
    outputs = 1 if encoding.predicts_number else encoding.label.width
    network = build_model(model, (encoding.width,), outputs, weights)
    try:
        network.load_state_dict(weights)
    except RuntimeError:
        raise FedsealError(
            f"The weights in {path} do not fit this model. Give the run's."
        ) from None
    return network, encoding
