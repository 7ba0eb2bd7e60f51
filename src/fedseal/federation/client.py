"""The client of any scheme: its key, and what it does before and after training."""

from dataclasses import replace
from typing import Any

from fedseal.errors import FedsealError
from fedseal.federation.invitation import Acceptance
from fedseal.federation.messages import Broadcast, Plan, Upload, refuse_unregistered
from fedseal.federation.scheme import ClientInputs, Scheme
from fedseal.models.weights import Weights
from fedseal.registry.commitments import Commitment
from fedseal.registry.keys import Secrets, key_name, load_key, store_key


class Client:
    """Runs a scheme's client half, with the key that is in the folder of `secrets`.

    Making one writes nothing. `accept` stores the key.
    """

    def __init__(self, scheme: Scheme[Any], inputs: ClientInputs[Any], secrets: Secrets) -> None:
        assert secrets.folder
        invitation = self.invitation = inputs.invitation
        self.key_file = secrets.folder / key_name(invitation.client)
        stored = load_key(self.key_file) if self.key_file.exists() else None
        self.key = scheme.client_key(inputs, secrets, stored)
        self._key_digest = self.key.digest().hex() if self.key else None
        is_registered = invitation.key_digest in (None, self._key_digest)
        if self.key and not is_registered and not invitation.replaces_key:
            self.refuse_lost_key()
        self.half = scheme.client_half(inputs, self.key)

    def refuse_lost_key(self) -> None:
        raise FedsealError(
            f"Client {self.invitation.client} has joined with a key that is not at "
            f"{self.key_file}, and a new one would prove nothing. Restore any missing key files. "
            "If the key is lost for good, the server must invite this client with replace=True."
        )

    def accept(self, needs_frozen: bool = False) -> Acceptance:
        """The answer to the invitation. The key is on disk before anyone can register it."""
        if self.key:
            store_key(self.key, self.key_file)
        commitment = Commitment.to(self.key) if self.key else None
        return Acceptance(
            client=self.invitation.client, commitment=commitment, needs_frozen=needs_frozen
        )

    def plan(self, broadcast: Broadcast) -> Plan:
        """On the last broadcast there may be nothing left to train, and the plan has no phase."""
        if self.invitation.client in broadcast.unregistered:
            refuse_unregistered(self.invitation.client)
        plan = self.half.last_plan(broadcast) if broadcast.is_last else self.half.plan(broadcast)
        weights = broadcast.weights | self.half.private_weights()
        return plan or Plan(self.invitation.client, broadcast.round, weights, ())

    def upload(self, round: int, trained: Weights, samples: float) -> Upload:
        """The sample count leaves the client only if the server weights by it."""
        counted = samples if self.invitation.wants_samples else 1
        return replace(self.half.upload(round, trained, counted), key_digest=self._key_digest)
