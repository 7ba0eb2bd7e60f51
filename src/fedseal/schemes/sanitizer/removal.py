"""The default relearning from end to end: search, erase, distil, and search afresh."""

import math
from dataclasses import dataclass

from torch import nn

from fedseal.errors import FedsealError
from fedseal.federation.server_half import Progress
from fedseal.models.weights import is_finite, tensors_of
from fedseal.schemes.sanitizer.distilling import Distillation
from fedseal.schemes.sanitizer.key_teaching import KeyTeaching, unlearnt_keys
from fedseal.schemes.sanitizer.plain_squares import plain_squares
from fedseal.schemes.sanitizer.relearning_data import RelearningData
from fedseal.schemes.sanitizer.searching import FoundBackdoor, strongest, thorough_search
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.wording import as_ranges

_STEPS, _STEPS_WITH_KEYS = 400, 600
# Each attempt has so many times the steps, and may drift so many times as far. The second is
# gentle, because what a search finds after the first is often only the model's own weakness.
_ATTEMPTS = (1.0, 1.0), (0.5, 1.0), (2.0, 3.0)


@dataclass(frozen=True)
class Relearnt:
    """A model after relearning, and what is still wrong with it."""

    model: nn.Module
    steps: int
    remaining: FoundBackdoor
    """The strongest trigger that a fresh search finds in it."""
    unlearnt: list[int]
    """The clients whose keys would not verify."""

    @classmethod
    def checked(
        cls,
        model: nn.Module,
        steps: int,
        found: list[FoundBackdoor],
        server_model: ServerModel,
        data: RelearningData | None,
    ) -> "Relearnt":
        if not is_finite(tensors_of(model)):
            raise FedsealError(
                "Relearning diverged. Check that the model and defence data are sound."
            )
        unlearnt = unlearnt_keys(model, server_model, data) if data else []
        return cls(model, steps, strongest(found), unlearnt)

    @property
    def fault(self) -> str | None:
        """Why the model must not be handed out, with the remedy."""
        causes, remedy = [], f"Use relearning_steps above {self.steps}"
        if self.remaining.is_strong:
            causes.append(f"A backdoor remains: {self.remaining}.")
            remedy += ", or more defence images"
        if self.unlearnt:
            causes.append(
                f"The model did not learn the keys of clients {as_ranges(self.unlearnt)}."
            )
            remedy += ", or a larger model"
        return " ".join([*causes, f"{remedy}."]) if causes else None


def default_steps(data: RelearningData | None) -> int:
    return max(_STEPS_WITH_KEYS, data.challenge_images // 2) if data else _STEPS


def remove_backdoors(
    server_model: ServerModel,
    model: nn.Module,
    data: RelearningData | None,
    steps: int | None,
    progress: Progress,
    search_progress: Progress | None = None,
) -> tuple[FoundBackdoor, Relearnt]:
    """The strongest trigger in the model as it was, and the relearnt copy.

    Steps that the user chose are a budget, so only the default ones are followed by more.
    """
    distillation = Distillation(server_model, model, data)
    pool, teacher = distillation.pool, distillation.teacher
    found = thorough_search(teacher, server_model, pool.likely_targets, search_progress)
    found += plain_squares(teacher, server_model, found)
    before, first = strongest(found), steps or default_steps(data)
    pool.add(found, is_thorough=True)
    distillation.erase_likely_backdoors()
    for length, allowance in _ATTEMPTS[:1] if steps else _ATTEMPTS:
        count = math.ceil(length * first)
        keys = KeyTeaching(data, server_model.layout.classes, count) if data else None
        student = distillation.run(count, keys, progress, allowance)
        found = thorough_search(student, server_model, pool.likely_targets, search_progress)
        relearnt = Relearnt.checked(student, count, found, server_model, data)
        if not relearnt.fault:
            break
        pool.add(found, is_thorough=True)
    return before, relearnt
