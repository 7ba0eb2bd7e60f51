"""From what the user gave to a suspect."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from fedseal.errors import CannotCheck, refuse_key_text
from fedseal.formats.collecting import read_model
from fedseal.formats.files.checkpoint import from_checkpoint
from fedseal.formats.files.onnx_graph import ONNX
from fedseal.formats.files.table import known_format_of
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.formats.stored_model import StoredModel
from fedseal.suspects.connection import Connection
from fedseal.suspects.endpoint import Endpoint
from fedseal.suspects.functions import Function, imported
from fedseal.suspects.hub.address import is_on_hub
from fedseal.suspects.hub.downloading import open_on_hub
from fedseal.suspects.kinds import FunctionSuspect, SavedScores, SavedText, TextServer
from fedseal.suspects.onnx_file import OnnxModel
from fedseal.suspects.suspect import Suspect
from fedseal.suspects.text_endpoint import is_text_server
from fedseal.suspects.transcripts.answer_kinds import SCORES, TEXTS

Source = str | os.PathLike[str] | nn.Module | Mapping[str, Any] | Callable[..., Any] | Suspect


def open_suspect(source: Source, timeout: float = 30, base: Source | None = None) -> Suspect:
    """Opens a suspect of any kind. No query is sent yet.

    Args:
        source: A model's file, folder or archive, `hf://ORG/NAME`, a URL, `file.py:function`, a
            `.jsonl` file of text, a folder of saved answers, a module, a state dictionary or a
            function. A suspect that is already open is returned as it is.
        timeout: The seconds to wait for each reply from a URL.
        base: The public model that training began from, which an adapter is merged into.

    Raises:
        CannotCheck: If the source is missing, damaged or of no known kind.
        FedsealError: If a key's text was given in place of a name.
    """
    refuse_key_text(source)
    public = None if base is None else open_base(base, timeout)
    if isinstance(source, str | os.PathLike):
        suspect = _open_named(os.fspath(source), timeout, has_base=public is not None)
    else:
        suspect = _open_object(source)
    suspect.base = public or suspect.base
    return suspect


def open_base(source: Source, timeout: float = 30) -> Suspect:
    """Opens a base or a reference. Of a repository on the Hub, only the main model is fetched."""
    if is_on_hub(source):
        return open_on_hub(str(source), timeout, has_base=False, is_base=True)
    return open_suspect(source, timeout)


def _open_object(source: Any) -> Suspect:
    if isinstance(source, Suspect):
        return source
    if isinstance(source, nn.Module):
        suspect = Suspect("the model", _from_module(source), Function(source))
        suspect.is_named = False
        return suspect
    if isinstance(source, LazyWeights):
        return Suspect("the weights", StoredModel(source.entries))
    if isinstance(source, Mapping | list | tuple):
        return Suspect("the state dictionary", from_checkpoint(source))
    if callable(source):
        return FunctionSuspect(source)
    raise CannotCheck(
        f"A suspect cannot be of the type {type(source).__name__}. Give a path, a URL, a module, "
        "a state dictionary or a function."
    )


def _open_named(name: str, timeout: float, has_base: bool) -> Suspect:
    if is_on_hub(name):
        return open_on_hub(name, timeout, has_base, is_base=False)
    if re.match("https?://", name, re.IGNORECASE):
        connection = Connection(name, timeout)
        if is_text_server(connection):
            return TextServer(connection)
        endpoint = Endpoint(connection)
        return Suspect(endpoint.name, queryable=endpoint)
    if os.path.lexists(name):
        return _open_path(name, has_base)
    if re.fullmatch(r"(.+\.py|[\w.]{2,}):[^\W\d]\w*", name):
        return FunctionSuspect(imported(name), name)
    if name.startswith("hf:/"):
        raise CannotCheck("Give a model on the Hub as the text hf://ORG/NAME, and not as a Path.")
    if re.search(r"[@?]|://|/v2/models/", name):  # it may hold a password, so it is not repeated
        raise CannotCheck("No file has that name. If it is a URL, begin it with https://.")
    raise CannotCheck(f"Cannot read the model {name}: No such file or directory.")


def _open_path(name: str, has_base: bool) -> Suspect:
    if name.lower().endswith(TEXTS.suffix) and not known_format_of(Path(name)):
        return SavedText(name)
    if SCORES.are_saved_in(Path(name)):
        return SavedScores(name)
    stored = read_model(Path(name), has_base)
    has_main = stored.entries or not stored.others
    can_run = has_main and known_format_of(stored.files[0]) is ONNX
    return Suspect(name, stored, OnnxModel(stored.files[0]) if can_run else None)


def _from_module(model: nn.Module) -> StoredModel:
    stored = from_checkpoint(model.state_dict())
    configs = getattr(model, "peft_config", None)
    if isinstance(configs, dict) and len(configs) == 1:
        stored.adapter_config = dict(vars(*configs.values()))
    return stored
