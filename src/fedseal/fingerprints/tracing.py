"""`trace`: whose copy a suspect was made from."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from fedseal.errors import CannotCheck
from fedseal.evidence.registry import Registry, load_registry
from fedseal.evidence.suspects import Source, Suspect, open_suspect
from fedseal.evidence.verification import examine_suspect, never_a_verdict
from fedseal.fingerprints.by_keys import trace_keys
from fedseal.fingerprints.by_weights import trace_weights
from fedseal.fingerprints.folder import KeeperFolder, find_keeper
from fedseal.fingerprints.queries import QueryOptions, is_only_answers, trace_queries
from fedseal.fingerprints.result import Trace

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
    """
    keys = keys or folder
    if keys is None:
        raise CannotCheck("Give the folder that holds the fingerprints or the keys.")
    with never_a_verdict():
        registered = None if registry is None else load_registry(registry)
        keeper = find_keeper(keys)
        if keeper is None:
            examination = examine_suspect(suspect, reference, model, timeout, base)
            return trace_keys(examination, keys, registered)
        kept = KeeperFolder(keeper)
        if registered and kept.public_key not in registered.members.keepers:
            raise CannotCheck(f"The registry does not commit to the fingerprints in {keeper}.")
        options = QueryOptions(
            model, base, examples, queries, answers, served_model, timeout, progress
        )
        if is_only_answers(suspect):
            return trace_queries(suspect, kept, options)
        opened = open_suspect(suspect, timeout, base)
        if opened.weights is None:
            return trace_queries(suspect, kept, options)
        return _by_weights_then_queries(opened, kept, options)


def _by_weights_then_queries(suspect: Suspect, kept: KeeperFolder, options: QueryOptions) -> Trace:
    """A disguise that defeats the alignment still leaves the model's answers as they were."""
    if options.model is None and options.examples is None:
        return trace_weights(suspect, kept)
    try:
        read = trace_weights(suspect, kept)
    except CannotCheck as unread:
        try:
            return trace_queries(suspect, kept, options)
        except CannotCheck as unasked:
            raise CannotCheck(f"{unread} Nor could it be queried: {unasked}") from None
    if read.recipients:
        return read
    try:
        # The weights were a first chance to name somebody, so the queries count double.
        return trace_queries(suspect, kept, options, methods=2)
    except CannotCheck as unasked:
        return replace(read, unchecked=(*read.unchecked, f"It could not be queried: {unasked}"))
