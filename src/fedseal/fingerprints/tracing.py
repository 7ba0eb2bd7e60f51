"""`trace`: whose copy a suspect was made from."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from fedseal.errors import CannotCheck, as_cannot_check
from fedseal.fingerprints.by_keys import trace_keys
from fedseal.fingerprints.by_weights import trace_weights
from fedseal.fingerprints.folder import KeeperFolder, find_keeper
from fedseal.fingerprints.history import History, history_of
from fedseal.fingerprints.queries import QueryOptions, trace_queries
from fedseal.fingerprints.result import Trace
from fedseal.registry.registry import Registry, load_registry
from fedseal.suspects.opening import Source, open_suspect
from fedseal.suspects.suspect import Suspect
from fedseal.verification.verifying import examine_suspect

File = str | os.PathLike[str]


def trace(
    suspect: Source,
    keys: File | None = None,
    base: Source | None = None,
    model: str | nn.Module | None = None,
    examples: Any = None,
    queries: int | None = None,
    *,
    folder: File | None = None,
    registry: File | Registry | None = None,
    reference: Source | None = None,
    timeout: float = 30,
    answers: File | None = None,
    served_model: str | None = None,
    no_uploads: bool = False,
    progress: Callable[[str, int, int], None] | None = None,
) -> Trace:
    """Names the recipients whose copies a suspect was made from, or raises `CannotCheck`.

    `keys`, or by another name `folder`, is a `Fingerprinter`'s folder or a run that has one. `base`
    is the public model that training began from, which is needed where an adapter was merged into
    it. A folder without fingerprints is searched for clients' keys, and `reference` then undoes
    disguises.

    A suspect that only answers is traced through `model`, the architecture, with at most `queries`
    inputs of the form of `examples`. `answers` is where they are saved, or were by an earlier
    trace. `served_model` picks one of an OpenAI-compatible server's models.

    A trained mean of most of the last copies may be the server's own, and names nobody. Give
    `no_uploads` if the recipients never sent those copies back.
    """
    keys = keys or folder
    if keys is None:
        raise CannotCheck("Give the folder that holds the fingerprints or the keys.")
    with as_cannot_check():
        registered = None if registry is None else load_registry(registry)
        found_folder = find_keeper(keys)
        if found_folder is None:
            examination = examine_suspect(suspect, reference, model, timeout, base)
            return trace_keys(examination, keys, registered)
        keeper = KeeperFolder(found_folder)
        if registered and keeper.public_key not in registered.members.keepers:
            raise CannotCheck(f"The registry does not commit to the fingerprints in {keeper.path}.")
        options = QueryOptions(
            model, base, examples, queries, answers, served_model, timeout, progress
        )
        return trace_history(suspect, history_of(keeper, no_uploads), options)


def trace_history(suspect: Source, history: History, options: QueryOptions) -> Trace:
    """The one test of fingerprints, which `trace`, `claim` and `judge` all run."""
    opened = open_suspect(suspect, options.timeout, options.base)
    try:
        if opened.weights is None:
            found = trace_queries(opened, history, options)
        else:
            found = _by_weights_then_queries(opened, history, options)
    except CannotCheck as error:
        raise CannotCheck(" ".join([str(error), *history.damage[:1]])) from None
    if history.damage and not found:
        raise CannotCheck(f"No fingerprint on record shows. {history.damage[0]}")
    return replace(found, unchecked=(*found.unchecked, *history.damage, *history.dropped))


def _by_weights_then_queries(suspect: Suspect, history: History, options: QueryOptions) -> Trace:
    """Tries the weights. If nobody is named, queries the model, which defeats any disguise."""
    if options.model is None and options.examples is None:
        return trace_weights(suspect, history)
    try:
        read = trace_weights(suspect, history)
    except CannotCheck as unread:
        try:
            return trace_queries(suspect, history, options)
        except CannotCheck as unasked:
            raise CannotCheck(f"{unread} Nor could it be queried: {unasked}") from None
    if read or read.undecided:
        return read
    try:
        # The weights were a first chance to name somebody, so the queries count double.
        return trace_queries(suspect, history, options, methods=2)
    except CannotCheck as unasked:
        return replace(read, unchecked=(*read.unchecked, f"It could not be queried: {unasked}"))
