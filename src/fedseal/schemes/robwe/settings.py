"""RobWE's settings. The defaults are what measured best; PAPER restores the published steps."""

from typing import Literal

from pydantic import Field

from fedseal.settings import MAX_BITS, Settings
from fedseal.watermarks.placement import MIN_BITS

PAPER = {"embedding": "loss", "detector": "statistical", "restore": False, "refit": "unsampled"}


class RobWESettings(Settings):
    """The table [robwe] of an experiment file."""

    bits: int | None = Field(default=None, ge=MIN_BITS, le=MAX_BITS)
    slice_bits: int | None = Field(default=None, ge=1, le=MAX_BITS)
    layers: tuple[str, ...] | None = None
    slice_layers: tuple[str, ...] | None = None
    embedding: Literal["projection", "loss"] = "projection"
    detector: Literal["exact", "statistical", "none"] = "exact"
    beta: int = Field(default=7, ge=1)
    restore: bool = True
    refit: Literal["all", "unsampled"] = "all"

    @property
    def bits_a_weight(self) -> float:
        # A projection needs room to move in; a loss can approach Cover's bound of two.
        return 0.5 if self.embedding == "projection" else 2.0
