"""RobWE for a hand-written server."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedseal.errors import FedsealError
from fedseal.evidence.keys import Secrets, key_name
from fedseal.evidence.registry import Commitment, Registry
from fedseal.federation.records import Broadcast, Receipt, Upload
from fedseal.loops.checks import require_clients, settings_from
from fedseal.models.weights import weights_of
from fedseal.schemes.robwe import enrolment
from fedseal.schemes.robwe.server import RobWEServerHalf
from fedseal.schemes.robwe.settings import PAPER, RobWESettings
from fedseal.schemes.robwe.stored_head import layout_for
from fedseal.storage import pack, read_bytes, unpack, write_atomically


class RobWEServer:
    """Invites clients, checks their slices and averages their bodies.

    `example` is a batch of inputs. `folder` gets the server's key, the registry and a checkpoint
    a round, from which `resume` goes on. A key already there is used again. `settings` are those
    of [robwe] and [screening] in an experiment file.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        *,
        clients: int,
        folder: str | os.PathLike[str],
        head: Sequence[str] | None = None,
        resume: bool = False,
        preset: str = "default",
        **settings: Any,
    ) -> None:
        require_clients(clients)
        own, screening = settings_from(RobWESettings, PAPER, preset, settings)
        self._folder = Path(folder)
        layout = layout_for(self._folder / "keys" / key_name(None), own, model, example, head)
        secret, research = Secrets(self._folder / "keys").recall(None)
        self._key = enrolment.server_key(secret, layout, clients, own, research)
        self._key.save(self._folder / "keys" / key_name(None))
        self._half = RobWEServerHalf(weights_of(model, layout.body), self._key, own, screening)
        self._checkpoint = self._folder / "checkpoint.safetensors"
        self._is_registered = False
        if resume and self._checkpoint.exists():
            content = read_bytes(self._checkpoint, "checkpoint")
            self._half.load_state(unpack(content, str(self._checkpoint)))
            self._is_registered = True

    @property
    def round(self) -> int:
        """How many rounds have been closed."""
        return self._half.round

    @property
    def flagged(self) -> list[int]:
        """The clients caught tampering."""
        return sorted(self._half.flagged)

    def invite(self, client: int) -> bytes:
        """Holds the client's slice, so send it to that client alone. Clients count from 0."""
        return enrolment.invite(self._key, client).to_bytes()

    def register(self, commitments: Iterable[bytes]) -> str:
        """Write registry.json from the clients' commitments, and return the digest to publish."""
        registry = Registry.gather(self._key, map(Commitment.from_bytes, commitments))
        registry = registry.save(self._folder / "registry.json")
        self._is_registered = True
        return registry.digest

    def broadcast(self, *, last: bool = False) -> Broadcast:
        """The body, for the round's clients; or with `last`, the final one, for all of them."""
        if not self._is_registered:
            raise FedsealError("Call register() with the clients' commitments before training.")
        return replace(self._half.broadcast(), is_last=last)

    def receive(self, upload: Upload) -> None:
        self._half.receive(upload)

    def close_round(self) -> list[Receipt]:
        """Average the good uploads. Each receipt has `client`, `accepted` and `reason`."""
        receipts = self._half.close_round()
        write_atomically(self._checkpoint, pack(self._half.state()), secret=True)
        return receipts
