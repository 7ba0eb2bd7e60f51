"""Sanitizer's settings. The defaults are what measured best; PAPER restores the published steps."""

from typing import Literal

from pydantic import ConfigDict, Field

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

    model_config = ConfigDict(use_attribute_docstrings=True)

    defence: float = Field(default=0.05, gt=0, lt=1)
    """The server's share of the training data, in a simulation."""
    when: Literal["rounds", "end"] = "rounds"
    """When triggers are recovered. "end" is the post-hoc baseline."""
    ranking: Literal["drift", "uwc"] = "drift"
    """How backdoor units are chosen."""
    subnet: float = Field(default=0.2, gt=0, le=1)
    """The share of units in the subnet that is searched."""
    least_width: int = Field(default=16, ge=1)
    """The fewest units that a layer of the subnet has."""
    fold_means: bool = True
    """Whether dropped units are replaced by their means."""
    widen: bool = True
    """Whether a subnet is doubled if its trigger does not work on the upload."""
    spread: bool = True
    """Whether recovery goes on from the last round's result."""
    restarts: bool = True
    """Whether, in a convolutional network, dense patches are tried as new starts and places."""
    recovery_steps: int = Field(default=10, ge=1)
    """The steps of recovery for each class and upload."""
    recovery_epochs: float | None = Field(default=None, gt=0)
    """Epochs over the defence data, in place of those steps."""
    recovery_batch: int = Field(default=32, ge=1)
    """The number of images in a step of recovery."""
    recovery_every: int = Field(default=4, ge=1)
    """After a client's first eight uploads, recovery runs in one round of this many."""
    drop_classes: bool = True
    """Whether recovery stops for classes far behind the leader."""
    memory_mb: int = Field(default=512, ge=1)
    """The memory that recovery may use."""
    target: Literal["gain", "outlier"] = "gain"
    """How a backdoor's target class is chosen."""
    prune: bool = False
    """Whether backdoor units are zeroed before averaging."""
    unlearn_uploads: bool = False
    """Whether each upload unlearns its trigger, as in the full-recovery baseline."""
    relearning: Literal["distil", "paper"] = "distil"
    """How the final model is relearnt."""
    relearning_steps: int | None = Field(default=None, ge=1)
    """The steps of relearning. By default at least 600, and more if a fault is left."""
    challenge: int = Field(default=64, ge=20, le=MAX_IMAGES)
    """The number of images in each key's challenge."""

    @property
    def alters_uploads(self) -> bool:
        """If not, the model before relearning is exactly that of an undefended run."""
        return self.when == "rounds" and (self.prune or self.unlearn_uploads)
