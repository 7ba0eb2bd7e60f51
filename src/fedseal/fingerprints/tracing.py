"""`trace`: whose copy a suspect was made from."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fedseal.errors import CannotCheck, FedsealError
from fedseal.evidence.keys import load_key
from fedseal.evidence.statistics import THRESHOLD, corrected
from fedseal.evidence.suspects import Source
from fedseal.evidence.verification import examine_suspect, never_a_verdict

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Trace:
    clients: tuple[int, ...]
    """Those whose keys verify, after correcting for the number of keys."""
    p_values: tuple[float, ...]
    keys_tried: int
    unchecked: tuple[str, ...]
    """For each key that gave no answer, the cause."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def trace(
    suspect: Source,
    keys: File,
    *,
    reference: Source | None = None,
    model: str | nn.Module | None = None,
    timeout: float = 30,
) -> Trace:
    """Which of the clients' keys in a folder the suspect carries."""
    folder = Path(keys, "keys") if Path(keys, "keys").is_dir() else Path(keys)
    files = [f for f in sorted(folder.glob("[!.]*")) if f.suffix.lower() == ".key"]
    with never_a_verdict():
        examination = examine_suspect(suspect, reference, model, timeout)
    chances: dict[bytes, tuple[int, float]] = {}
    unchecked = []
    for file in files:
        try:
            key = load_key(file)
        except FedsealError as error:
            unchecked.append(str(error))
            continue
        try:
            if key.client is not None:
                chances[key.digest()] = key.client, examination.decisive(key)["p_value"]
        except FedsealError as error:
            if key.challenge:  # a failing endpoint must not be asked again for every key
                raise CannotCheck(str(error)) from None
            unchecked.append(f"{file.name}: {error}")
    each = sorted((client, corrected(p, len(chances))) for client, p in chances.values())
    named = [(client, p_value) for client, p_value in each if p_value <= THRESHOLD]
    if unchecked and not named:
        raise CannotCheck(f"{len(unchecked)} of {len(files)} keys gave no answer. {unchecked[0]}")
    if not chances:
        raise CannotCheck(f"{folder} is no folder with clients' .key files in it.")
    clients, p_values = zip(*named) if named else ((), ())
    return Trace(clients, p_values, len(chances), tuple(unchecked))
