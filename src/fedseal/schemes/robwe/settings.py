"""RobWE's settings. The defaults are what measured best; PAPER restores the published steps."""

from typing import Literal

from pydantic import ConfigDict, Field

from fedseal.settings import MAX_BITS, Settings
from fedseal.watermarks.placement import MIN_BITS

PAPER = {"embedding": "loss", "detector": "statistical", "restore": False, "refit": "unsampled"}


class RobWESettings(Settings):
    """The table [robwe] of an experiment file."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    bits: int | None = Field(default=None, ge=MIN_BITS, le=MAX_BITS)
    """The length of a client's private mark. By default it is 100, or what fits."""
    slice_bits: int | None = Field(default=None, ge=1, le=MAX_BITS)
    """The length of each slice. By default it is 100, or what fits."""
    layers: tuple[str, ...] | None = None
    """The head's layers that carry the private mark. By default they are its matrices."""
    slice_layers: tuple[str, ...] | None = None
    """The body's layers that carry the slices. By default they are its last."""
    embedding: Literal["projection", "loss"] = "projection"
    """Whether marks are embedded by projection, or by a term of the loss."""
    detector: Literal["exact", "statistical", "none"] = "exact"
    """How the server tells a tampered slice: by any wrong bit, by comparison, or not at all."""
    beta: int = Field(default=7, ge=1)
    """The number of flagged clients after which the statistical detector changes its rule."""
    restore: bool = True
    """Whether the server projects the accepted slices again after averaging."""
    refit: Literal["all", "unsampled"] = "all"
    """Whose heads are fitted to the final body."""

    @property
    def bits_a_weight(self) -> float:
        # A projection needs room to move in; a loss can approach Cover's bound of two.
        return 0.5 if self.embedding == "projection" else 2.0
