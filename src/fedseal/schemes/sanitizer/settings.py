"""Sanitizer's settings. The defaults are what measured best; PAPER restores the published steps."""

from typing import Literal

from pydantic import Field

from fedseal.settings import Settings
from fedseal.watermarks.challenge import MAX_IMAGES

PAPER = {
    "ranking": "uwc",
    "fold_means": False,
    "least_width": 1,
    "widen": False,
    "restarts": False,
    "recovery_epochs": 2,
    "recovery_batch": 128,
    "recovery_every": 1,
    "drop_classes": False,
    "target": "outlier",
    "prune": True,
    "relearning": "paper",
}


class SanitizerSettings(Settings):
    """How the server recovers triggers, and how it relearns the final model."""

    defence: float = Field(default=0.05, gt=0, lt=1)
    when: Literal["rounds", "end"] = "rounds"
    ranking: Literal["drift", "uwc"] = "drift"
    subnet: float = Field(default=0.2, gt=0, le=1)
    least_width: int = Field(default=16, ge=1)
    fold_means: bool = True
    widen: bool = True
    spread: bool = True
    restarts: bool = True
    recovery_steps: int = Field(default=10, ge=1)
    recovery_epochs: float | None = Field(default=None, gt=0)
    recovery_batch: int = Field(default=32, ge=1)
    recovery_every: int = Field(default=4, ge=1)
    drop_classes: bool = True
    memory_mb: int = Field(default=512, ge=1)
    target: Literal["gain", "outlier"] = "gain"
    prune: bool = False
    unlearn_uploads: bool = False
    relearning: Literal["distil", "paper"] = "distil"
    relearning_steps: int | None = Field(default=None, ge=1)
    challenge: int = Field(default=64, ge=20, le=MAX_IMAGES)

    @property
    def alters_uploads(self) -> bool:
        """If not, the model before relearning is exactly that of an undefended run."""
        return self.when == "rounds" and (self.prune or self.unlearn_uploads)
