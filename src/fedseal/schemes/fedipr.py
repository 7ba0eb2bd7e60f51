"""FedIPR's feature marks: FedAvg, with every client's bits in the same normalisation scales.

Li et al., FedIPR: Ownership Verification for Federated Deep Neural Network Models.
"""

from functools import partial

from fedseal.evidence.keys import Key
from fedseal.federation.records import Phase
from fedseal.marks.expansion import derive_secret
from fedseal.marks.placement import private_mark
from fedseal.models.layout import Layout, Shapes
from fedseal.schemes.plain import FedAvgClient


def client_key(secret: bytes, client: int, server: Key, layout: Layout, bits: int | None) -> Key:
    weights = {name: shape for name, shape in layout.trained.items() if not name.endswith("bias")}
    scales: Shapes = {name: shape for name, shape in weights.items() if len(shape) == 1}
    # A model without normalisation is marked in its last layer.
    layers = scales or dict([weights.popitem()])
    return Key(
        scheme="fedipr",
        client=client,
        secret=secret,
        federation=server.federation,
        research=server.research,
        mark=private_mark(derive_secret(secret, "mark"), layers, bits, bits_a_weight=2),
    )


class FedIPRClient(FedAvgClient):
    def __init__(self, key: Key, epochs: int) -> None:
        assert key.client is not None and key.mark
        super().__init__(key.client, {}, epochs)
        self._mark = key.mark

    def _phases(self) -> tuple[Phase, ...]:
        penalty = partial(self._mark.loss, bits=self._mark.bits(), kind="hinge")
        return (Phase("all", self._epochs, penalty),)
