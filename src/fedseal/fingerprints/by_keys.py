"""Tracing without fingerprints: which of the clients' own keys a suspect carries."""

import os
from pathlib import Path

from fedseal.errors import CannotCheck, FedsealError
from fedseal.fingerprints.result import Trace
from fedseal.registry.keys import load_key
from fedseal.registry.registry import Registry
from fedseal.statistics import THRESHOLD, corrected, doubt
from fedseal.verification.examination import Examination

_ONE_MODEL_FOR_ALL = ("sanitizer", "fedipr")
"""The schemes that put every client's mark into the model that all of them get."""
_A_MODEL_FOR_EACH = ("robwe",)
"""The schemes in which a model shows several keys only if their owners pooled their models."""
_REMEDY = (
    "`fedseal verify` shows whether a suspect is the federation's model. To learn who leaked it, "
    "give each recipient a fingerprinted copy, with `fedseal issue` or fingerprint.enabled."
)


def trace_keys(
    examination: Examination, keys: str | os.PathLike[str], registry: Registry | None
) -> Trace:
    folder = Path(keys, "keys") if Path(keys, "keys").is_dir() else Path(keys)
    files = [f for f in sorted(folder.glob("[!.]*")) if f.suffix.lower() == ".key"]
    chances: dict[bytes, tuple[int, float, bool]] = {}
    unchecked = []
    schemes = set()
    for file in files:
        try:
            key = load_key(file)
        except FedsealError as error:
            unchecked.append(str(error))
            continue
        if key.scheme in _ONE_MODEL_FOR_ALL:
            shared = (
                f"Under the scheme {key.scheme} all clients get one model with every key's mark, "
                f"so its keys cannot name a leaker. {_REMEDY}"
            )
            unchecked.append(f"{file.name}: {shared}")
            continue
        try:
            if key.client is not None and (not registry or registry.commitment_to(key)):
                found = examination.count(key.decisive_proof())
                p_value = 1.0 if found.shown_by_base else found.p_value
                sure = not key.research and not doubt(p_value * len(files), found.unfitted_p_value)
                chances[key.digest()] = key.client, p_value, sure
                schemes.add(key.scheme)
            elif key.client is not None:
                unchecked.append(f"{file.name}: it is not in the registry.")
        except FedsealError as error:
            if key.challenge:  # a failing endpoint must not be asked again for every key
                raise CannotCheck(str(error)) from None
            unchecked.append(f"{file.name}: {error}")
    each = sorted(
        (client, corrected(p, len(chances)), sure) for client, p, sure in chances.values()
    )
    named = [entry for entry in each if entry[1] <= THRESHOLD]
    if unchecked and not named:
        raise CannotCheck(f"{len(unchecked)} of {len(files)} keys gave no answer. {unchecked[0]}")
    if len({client for client, _, _ in named}) > 1 and not schemes <= set(_A_MODEL_FOR_EACH):
        raise CannotCheck(
            f"The suspect carries {len(named)} clients' keys, and their scheme may put all marks "
            f"into one model, so they name no leaker. {_REMEDY}"
        )
    if not chances:
        raise CannotCheck(f"{folder} is no folder with fingerprints or clients' .key files in it.")
    if not named:
        examination.suspect.require_no_doubt()
    clients, p_values, each_sure = zip(*named) if named else ((), (), ())
    names = tuple(f"client-{client}" for client in clients)
    conclusive = bool(named) and all(each_sure)
    return Trace(names, p_values, len(chances), conclusive, unchecked=tuple(unchecked))
