"""RobWE's client half: FedRep, with a private mark in the head and a slice in the body."""

from functools import partial

from torch import Tensor

from fedseal.federation.client_half import FedRepClient
from fedseal.federation.messages import Broadcast, Phase, Upload
from fedseal.models.weights import Weights
from fedseal.registry.keys import Key
from fedseal.schemes.robwe.settings import RobWESettings


class RobWEClientHalf(FedRepClient):
    """Embeds both marks, by projection or by a term in the loss."""

    def __init__(
        self,
        key: Key,
        head: Weights,
        epochs: int,
        head_epochs: int,
        settings: RobWESettings,
        false_bits: Tensor | None = None,
    ) -> None:
        """A tamperer embeds `false_bits` in place of its slice's."""
        assert key.client is not None and key.mark and key.slice
        super().__init__(key.client, head, epochs, head_epochs, settings.refit == "all")
        self._mark, self._slice, self._false_bits = key.mark, key.slice, false_bits
        self._projects = settings.embedding == "projection"

    def _phases(self) -> tuple[Phase, ...]:
        if self._projects:
            return super()._phases()
        bits = self._slice.bits() if self._false_bits is None else self._false_bits
        return (
            Phase(
                "head",
                self._head_epochs,
                partial(self._mark.loss, bits=self._mark.bits(), kind="bce"),
            ),
            Phase("body", self._epochs, partial(self._slice.loss, bits=bits, kind="bce")),
        )

    def _start(self, broadcast: Broadcast) -> Weights:
        weights = super()._start(broadcast)
        # The large first move comes before training, which then makes up for it.
        if self._projects:
            self._mark.project(weights)
        return weights

    def keep(self, trained: Weights) -> None:
        super().keep(trained)
        if self._projects:
            self._mark.project(self._head)

    def upload(self, round: int, trained: Weights, samples: float) -> Upload:
        upload = super().upload(round, trained, samples)
        if self._projects:
            self._slice.project(upload.weights, self._false_bits)
        return upload
