"""The server half that only averages. Schemes extend it with their own steps."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fedseal.federation.records import Broadcast, Receipt, Upload
from fedseal.federation.screening import Screen, Screening, capped, clip_factor
from fedseal.models.weights import Weights

log = logging.getLogger("fedseal.uploads")
Progress = Callable[[int, int], None]
_COUNTS_FOR_A_MEDIAN = 7


def log_refusal(round: int, client: object, reason: str) -> None:
    log.warning("Round %d: client %s's upload %s, and is left out.", round + 1, client, reason)


class Server:
    """Adds each upload to a running sum as it arrives, so memory does not grow with clients."""

    def __init__(
        self, weights: Weights, clients: int, screening: Screening, *, by_samples: bool
    ) -> None:
        self.weights, self.round = weights, 0
        self.flagged: set[int] = set()
        self._screen, self._by_samples = Screen(screening, clients), by_samples
        self._open_round()

    def _open_round(self) -> None:
        self._receipts: list[Receipt] = []
        self._waiting: list[tuple[Receipt, Weights, int]] = []
        self._counts: list[int] = []
        self._sum: Weights = {}
        self._divisor = 0.0

    def broadcast(self) -> Broadcast:
        return Broadcast(self.round, dict(self.weights))

    def receive(self, upload: Upload) -> None:
        update = self._screen.admit(upload, self.round, self.weights)
        if isinstance(update, str):
            self.reject(Receipt(upload.client, False, update))
        else:
            self._examine(upload, update)

    def _examine(self, upload: Upload, update: Weights) -> None:
        """A scheme's look at a well-formed upload, which ends in `_accept` or `reject`."""
        self._accept(Receipt(upload.client, True), update, upload.samples)

    def reject(self, receipt: Receipt) -> None:
        log_refusal(self.round, receipt.client, receipt.reason)
        self._receipts.append(receipt)

    def _accept(self, receipt: Receipt, update: Weights, samples: int) -> None:
        self._counts.append(int(samples) if self._by_samples else 1)
        self._waiting.append((receipt, update, self._counts[-1]))
        # A false sample count shows only beside others, so the first few uploads wait.
        if not self._by_samples or len(self._counts) >= _COUNTS_FOR_A_MEDIAN:
            self._add_waiting()

    def _add_waiting(self) -> None:
        settings = self._screen.settings
        for receipt, update, samples in self._waiting:
            weight = capped(samples, self._counts, settings)
            bounds = [f"had its sample count capped at {weight:.0f}"] if weight < samples else []
            scale = clip_factor(update, settings.clip)
            if scale < 1:
                bounds.append(f"was clipped to {scale:.2g} of its size")
            for name, change in update.items():
                if name not in self._sum:
                    dtype = torch.float32 if change.is_floating_point() else torch.float64
                    self._sum[name] = torch.zeros_like(change, dtype=dtype)
                self._sum[name].add_(change, alpha=weight * scale)
            self._divisor += weight
            self._receipts.append(replace(receipt, reason=" and ".join(bounds)))
        self._waiting = []

    def close_round(self) -> list[Receipt]:
        """Average what was accepted. With no good upload the model stays as it was."""
        self._add_waiting()
        averaged = dict(self.weights)
        for name, total in self._sum.items():
            before = self.weights[name]
            mean = before + total / self._divisor
            averaged[name] = (mean if before.is_floating_point() else mean.round()).to(before.dtype)
        receipts, self.weights = self._receipts, averaged
        self.round += 1
        self._screen.next_round()
        self._open_round()
        return receipts

    def finish(self, progress: Progress) -> None:
        """A scheme's work after the last round."""

    def state(self) -> dict[str, Any]:
        return {
            "round": self.round,
            "weights": self.weights,
            "flagged": sorted(self.flagged),
            "seen": self._screen.state(),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.round, self.flagged = state["round"], set(state["flagged"])
        self.weights = {
            name: state["weights"][name].to(t.device) for name, t in self.weights.items()
        }
        self._screen.load_state(state["seen"])
