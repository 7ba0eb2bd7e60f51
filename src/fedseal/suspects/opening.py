"""From what the user gave to a suspect."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from fedseal.errors import CannotCheck
from fedseal.formats.collecting import read_model
from fedseal.formats.files.checkpoint import from_checkpoint
from fedseal.formats.files.onnx_graph import ONNX
from fedseal.formats.files.table import known_format_of
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.formats.stored_model import StoredModel
from fedseal.suspects.connection import Connection
from fedseal.suspects.endpoint import Endpoint
from fedseal.suspects.functions import Function, imported
from fedseal.suspects.onnx_file import OnnxModel
from fedseal.suspects.suspect import Suspect

Source = str | os.PathLike[str] | nn.Module | Mapping[str, Any] | Callable[..., Any] | Suspect


def open_suspect(source: Source, timeout: float = 30, base: Source | None = None) -> Suspect:
    """`base` is the public model that training began from, which an adapter is merged into."""
    public = None if base is None else open_suspect(base, timeout)
    if isinstance(source, Suspect):
        source.base = public or source.base
        return source
    if isinstance(source, nn.Module):
        return Suspect("the model", _from_module(source), Function(source), public)
    if isinstance(source, LazyWeights):
        return Suspect("the weights", StoredModel(source.entries), base=public)
    if isinstance(source, Mapping | list | tuple):
        return Suspect("the state dictionary", from_checkpoint(source), base=public)
    if callable(source):
        return Suspect("the function", queryable=Function(source), base=public)
    name = os.fspath(source)
    if re.match("https?://", name, re.IGNORECASE):
        endpoint = Endpoint(Connection(name, timeout))
        return Suspect(endpoint.name, queryable=endpoint, base=public)
    if os.path.lexists(name):
        return _open_path(name, public)
    if re.fullmatch(r"(.+\.py|[\w.]{2,}):[^\W\d]\w*", name):
        return Suspect(name, queryable=Function(imported(name)), base=public)
    if re.search(r"[@?]|://|/v2/models/", name):  # it may hold a password, so it is not repeated
        raise CannotCheck("No file has that name. If it is a URL, begin it with https://.")
    raise CannotCheck(f"Cannot read the model {name}: No such file or directory.")


def _open_path(name: str, base: Suspect | None) -> Suspect:
    stored = read_model(Path(name), has_base=base is not None)
    has_main = stored.entries or not stored.others
    can_run = has_main and known_format_of(stored.files[0]) is ONNX
    return Suspect(name, stored, OnnxModel(stored.files[0]) if can_run else None, base)


def _from_module(model: nn.Module) -> StoredModel:
    stored = from_checkpoint(model.state_dict())
    configs = getattr(model, "peft_config", None)
    if isinstance(configs, dict) and len(configs) == 1:
        stored.adapter_config = dict(vars(*configs.values()))
    return stored
