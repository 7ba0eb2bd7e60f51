"""RobWE's server half: check each upload's slice, average the rest, and restore the slices."""

from typing import Any

from fedseal.federation.messages import Receipt
from fedseal.federation.server_half import RoundRules, ServerHalf, Submission
from fedseal.models.weights import Weights
from fedseal.schemes.robwe.detector import StatisticalDetector
from fedseal.schemes.robwe.settings import RobWESettings
from fedseal.watermarks.placement import CommonMark


class RobWEServerHalf(ServerHalf):
    """Refuses uploads whose slice was tampered with, and keeps the accepted slices in the body."""

    def __init__(
        self, body: Weights, rules: RoundRules, common: CommonMark, settings: RobWESettings
    ) -> None:
        super().__init__(body, rules)
        self._common, self._settings = common, settings
        self._detector = StatisticalDetector(settings.beta)
        self._undecided: dict[int, tuple[float, Submission]] = {}
        self.contributors: set[int] = set()

    def _examine(self, submission: Submission) -> None:
        # Taking a fingerprint off could flip a bit that the client embedded honestly.
        client = submission.upload.client
        rate = self._common.slice(client).match_rate(submission.as_received)
        if self._settings.detector == "statistical":  # it needs the whole round's rates
            self._undecided[client] = rate, submission
        else:
            self._decide(rate, submission, rate == 1 or self._settings.detector == "none")

    def _decide(self, rate: float, submission: Submission, honest: bool) -> None:
        client = submission.upload.client
        if honest:
            self.contributors.add(client)
            self._accept(Receipt(client, True, match_rate=rate), submission)
        else:
            self.flagged.add(client)
            self.reject(Receipt(client, False, "has a tampered slice", rate))

    def _after_uploads(self) -> None:
        if self._undecided:
            verdicts = self._detector.judge({c: rate for c, (rate, _) in self._undecided.items()})
            for client, (rate, submission) in self._undecided.items():
                self._decide(rate, submission, verdicts[client])
            self._undecided = {}

    def _after_averaging(self) -> None:
        # Averaging dilutes a slice, and a client that is seldom sampled could not show its part.
        if self._settings.restore:
            for client in sorted(self.contributors):
                self._common.slice(client).project_in_place(self.weights)

    def state(self) -> dict[str, Any]:
        own = {"contributors": sorted(self.contributors), "detector": self._detector.state()}
        return super().state() | own

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.contributors = set(state["contributors"])
        self._detector.load_state(state["detector"])
