"""RobWE's server half: check each upload's slice, average the rest, and restore the slices."""

from typing import Any

from fedseal.evidence.keys import Key
from fedseal.federation.records import Receipt, Upload
from fedseal.federation.screening import Screening
from fedseal.federation.server import Server
from fedseal.models.weights import Weights
from fedseal.schemes.robwe.detector import StatisticalDetector
from fedseal.schemes.robwe.settings import RobWESettings


class RobWEServerHalf(Server):
    def __init__(
        self, body: Weights, key: Key, settings: RobWESettings, screening: Screening
    ) -> None:
        assert key.common
        super().__init__(body, key.common.clients, screening, by_samples=False)
        self._common, self._settings = key.common, settings
        self._detector = StatisticalDetector(settings.beta)
        self._undecided: dict[int, tuple[float, Weights]] = {}
        self.contributors: set[int] = set()

    def _examine(self, upload: Upload, update: Weights) -> None:
        rate = self._common.slices[upload.client].match_rate(upload.weights)
        if self._settings.detector == "statistical":  # it needs the whole round's rates
            self._undecided[upload.client] = rate, update
        else:
            self._decide(
                upload.client, rate, update, rate == 1 or self._settings.detector == "none"
            )

    def _decide(self, client: int, rate: float, update: Weights, honest: bool) -> None:
        if honest:
            self.contributors.add(client)
            self._accept(Receipt(client, True, match_rate=rate), update, samples=1)
        else:
            self.flagged.add(client)
            self.reject(Receipt(client, False, "has a tampered slice", rate))

    def close_round(self) -> list[Receipt]:
        if self._undecided:
            verdicts = self._detector.judge({c: rate for c, (rate, _) in self._undecided.items()})
            for client, (rate, update) in self._undecided.items():
                self._decide(client, rate, update, verdicts[client])
            self._undecided = {}
        receipts = super().close_round()
        # Averaging dilutes a slice, and a client that is seldom sampled could not show its part.
        if self._settings.restore and any(receipt.accepted for receipt in receipts):
            for client in self.contributors:
                self._common.slices[client].project_in_place(self.weights)
        return receipts

    def state(self) -> dict[str, Any]:
        own = {"contributors": sorted(self.contributors), "detector": self._detector.state()}
        return super().state() | own

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.contributors = set(state["contributors"])
        self._detector.load_state(state["detector"])
