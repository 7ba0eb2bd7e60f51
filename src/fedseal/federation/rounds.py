"""Closing the rounds of one run of a driver, and refusing a run in which nothing was trained."""

from collections.abc import Mapping

from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.federation.server import Server


class Rounds:
    """With `averages_outside`, the framework averages the uploads that `server` has accepted."""

    def __init__(self, server: Server, averages_outside: bool) -> None:
        self._server, self._averages_outside = server, averages_outside
        self._aggregated: list[bool] = []
        self._last_refusal = "No client answered."

    @property
    def last_was_aggregated(self) -> bool:
        return self._aggregated[-1]

    def close(self, averaged: Mapping[str, Tensor] | None) -> int:
        """`averaged` is the framework's result, if any. Returns how many uploads were accepted."""
        server = self._server
        own = server.own_copy(averaged, "The average of the uploads") if averaged else None
        receipts = server.close_round(own, save=False)
        accepted = sum(receipt.accepted for receipt in receipts)
        self._aggregated.append(own is not None if self._averages_outside else accepted > 0)
        if self.last_was_aggregated:  # or a restart would take empty rounds for training
            server.save()
        for receipt in receipts:
            self._last_refusal = (
                "The strategy gave no result for the uploads that it was passed."
                if receipt.accepted
                else f"Client {receipt.client}'s last upload {receipt.reason}."
            )
        return accepted

    def require_training(self) -> None:
        if self._aggregated and not any(self._aggregated):
            raise FedsealError(
                f"Nothing was aggregated in {len(self._aggregated)} rounds, so no model was "
                f"trained. {self._last_refusal}"
            )
