"""FedIPR's feature marks: FedAvg, with every client's bits in the same normalisation scales.

Li et al., FedIPR: Ownership Verification for Federated Deep Neural Network Models.
"""

from functools import partial

from fedseal.expansion import derive_secret
from fedseal.federation.client_half import ClientHalf, FedAvgClient
from fedseal.federation.messages import Phase
from fedseal.federation.scheme import ClientInputs, Scheme, ServerInputs
from fedseal.models.layout import Shapes
from fedseal.registry.keys import Key, Secrets, bare_server_key
from fedseal.schemes.robwe.scheme import RobWE
from fedseal.schemes.robwe.settings import RobWESettings
from fedseal.watermarks.placement import private_mark


class FedIPR(Scheme[RobWESettings]):
    """RobWE's marked baseline. Its server only averages and signs the registry."""

    name = "fedipr"
    section, settings_type, paper = RobWE.section, RobWE.settings_type, RobWE.paper
    private_settings = ("bits",)

    def server_key(self, inputs: ServerInputs[RobWESettings], stored: Key | None) -> Key:
        return bare_server_key(self.name, inputs.secrets)

    def client_key(
        self, inputs: ClientInputs[RobWESettings], secrets: Secrets, stored: Key | None
    ) -> Key:
        if stored and stored.federation == inputs.invitation.federation:
            return stored
        trained = inputs.layout.trained
        weights = {name: shape for name, shape in trained.items() if not name.endswith("bias")}
        scales: Shapes = {name: shape for name, shape in weights.items() if len(shape) == 1}
        # A model without normalisation is marked in its last layer.
        layers = scales or dict([weights.popitem()])
        secret, research = secrets.recall(inputs.invitation.client)
        return Key(
            scheme=self.name,
            client=inputs.invitation.client,
            secret=secret,
            federation=inputs.invitation.federation,
            research=research,
            mark=private_mark(derive_secret(secret, "mark"), layers, inputs.settings.bits, 2),
        )

    def client_half(self, inputs: ClientInputs[RobWESettings], key: Key | None) -> ClientHalf:
        assert key
        return FedIPRClient(key, inputs.epochs)


class FedIPRClient(FedAvgClient):
    """Adds a hinge loss for its bits to the task's."""

    def __init__(self, key: Key, epochs: int) -> None:
        assert key.client is not None and key.mark
        super().__init__(key.client, {}, epochs)
        self._mark = key.mark

    def _phases(self) -> tuple[Phase, ...]:
        penalty = partial(self._mark.loss, bits=self._mark.bits(), kind="hinge")
        return (Phase("all", self._epochs, penalty),)
