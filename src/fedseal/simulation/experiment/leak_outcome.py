"""What `trace` says of a client's copy after an attack."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedseal.errors import CannotCheck
from fedseal.fingerprints.by_weights import trace_weights
from fedseal.fingerprints.copies import marked_tensors
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.history import history_of
from fedseal.models.weights import Weights
from fedseal.simulation.attacks.context import AttackedModel
from fedseal.suspects.opening import open_suspect

_LAST_ROUNDS = 10


class LeakJudge:
    """The first of `clients` is the thief, and the others join it in that order."""

    def __init__(self, folder: Path, clients: Sequence[int]) -> None:
        self._keeper = KeeperFolder(folder)
        self._history = history_of(self._keeper, no_uploads=True)
        self._names = [f"client-{client}" for client in clients]

    def own_copies(self) -> list[Weights]:
        """The fingerprinted tensors that the thief was sent in its last rounds."""
        name = self._names[0]
        sent = [m for m in self._keeper.models.values() if m.stored and name in m.recipients]
        secret = self._keeper.secret_of(name)
        return [marked_tensors(m.weights(), m.marking, secret) for m in sent[-_LAST_ROUNDS:]]

    def measure(self, attacked: AttackedModel) -> dict[str, Any]:
        """The score, p-value and share are those of the least exposed leaker."""
        leakers = self._names[: attacked.colluders]
        try:
            found = trace_weights(open_suspect(attacked.model), self._history)
        except CannotCheck:
            return {"traced": False, "score": None, "p_value": None, "share": None, "innocents": 0}
        faintest = min(leakers, key=lambda name: found.scores.get(name, 0))
        leak = next((leak for leak in found.leaks if leak.recipient == faintest), None)
        return {
            "traced": set(leakers) <= set(found.recipients),
            "score": found.scores.get(faintest, 0),
            "p_value": leak and leak.p_value,
            "share": leak and leak.share,
            "innocents": len(set(found.recipients) - set(leakers)),
        }
