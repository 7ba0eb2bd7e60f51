"""`trace`: whose copy a suspect was made from."""

import os
from typing import Any

from torch import nn

from fedseal.errors import CannotCheck
from fedseal.evidence.registry import Registry, load_registry
from fedseal.evidence.suspects import Source, open_suspect
from fedseal.evidence.verification import examine_suspect, never_a_verdict
from fedseal.fingerprints.by_keys import trace_keys
from fedseal.fingerprints.by_weights import trace_weights
from fedseal.fingerprints.folder import KeeperFolder, find_keeper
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
) -> Trace:
    """Names the recipients whose copies a suspect was made from, or raises `CannotCheck`.

    `keys`, or by another name `folder`, is a `Fingerprinter`'s folder or a run that has one. `base`
    is the public model that training began from, which is needed where an adapter was merged into
    it. A folder without fingerprints is searched for clients' keys, and `reference` then undoes
    disguises.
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
        return trace_weights(open_suspect(suspect, timeout, base), kept)
