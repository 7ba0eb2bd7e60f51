"""`sanitize`: removing the backdoors of a finished model, with no federation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from fedseal.data.datasets import from_dataset
from fedseal.data.examples import Examples
from fedseal.default_device import ignores_default_device
from fedseal.errors import FedsealError
from fedseal.models.copying import copy_model
from fedseal.models.weights import load_weights, weights_of
from fedseal.randomness import seeded
from fedseal.schemes.sanitizer.clean_statistics import with_better_statistics
from fedseal.schemes.sanitizer.removal import remove_backdoors
from fedseal.schemes.sanitizer.scheme import SanitizerScheme, require_labels
from fedseal.schemes.sanitizer.searching import STRONG_SUCCESS, FoundBackdoor
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.schemes.sanitizer.settings import SanitizerSettings

FEWEST_IMAGES = 100
_TEST_SHARE, _MOST_SET_ASIDE, _MOST_TESTED, _JUDGING_IMAGES = 10, 1000, 10_000, 1024
_ENOUGH_TESTED, _MOST_GAIN_FROM_STATISTICS = 1000, 0.15
Stages = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Sanitized:
    """What `sanitize` did to a model. Printed, it says so in words.

    Attributes:
        accuracy_before: The share of the test images that the model got right.
        accuracy_after: The same for the sanitised model.
        test_images: How many images those two were measured on. Relearning saw none of them.
        found_before: The strongest trigger that a search found in the model.
        found_after: The strongest that a fresh search finds in the sanitised model.
    """

    accuracy_before: float
    accuracy_after: float
    test_images: int
    found_before: FoundBackdoor
    found_after: FoundBackdoor

    def to_dict(self) -> dict[str, Any]:
        """The result as `fedseal sanitize --json` prints it.

        Returns:
            Plain values, with the kind, target and success of each trigger.
        """
        found = {"found_before": self.found_before, "found_after": self.found_after}
        return vars(self) | {name: one.to_dict() for name, one in found.items()}

    def __str__(self) -> str:
        meaning = (
            "The model likely had a backdoor, to that class or to others."
            if self.found_before.is_likely
            else "That does not show whether the model had a backdoor."
        )
        are_few = self.test_images < _ENOUGH_TESTED
        caution = " So few images can hide the loss of a point or two." if are_few else ""
        bar = STRONG_SUCCESS[self.found_after.kind]
        return (
            f"Accuracy on {self.test_images:,} images: {self.accuracy_before:.1%} before, and "
            f"{self.accuracy_after:.1%} after.{caution}\n"
            f"The strongest trigger before: {self.found_before}. {meaning}\n"
            f"The strongest that a new search finds after: {self.found_after}. Even a clean model "
            f"can be steered, so that kind is refused only from {bar:.0%}."
        )


@ignores_default_device
def sanitize(
    model: nn.Module,
    defence: Any,
    *,
    test: Any = None,
    relearning_steps: int | None = None,
    seed: int = 0,
    progress: Stages | None = None,
) -> Sanitized:
    """Remove the backdoors of a finished image classifier, in place.

    Args:
        model: It takes images in [0, 1]. If it needs them normalised, do that in its `forward`.
        defence: A Dataset of clean (image, label) pairs, best a few thousand.
        test: A Dataset on which to measure accuracy. By default a tenth of `defence` is set aside.
        relearning_steps: By default 400, and up to 1,000 more if a backdoor is left.
        seed: Decides the searches and the relearning.
        progress: Is called with a stage's name, the steps done and their total.

    Returns:
        The accuracy and the strongest trigger, before and after.

    Raises:
        FedsealError: The images do not suit the model, or a backdoor remains. `model` is then
            unchanged.
    """
    clean = from_dataset(defence, "The defence data")
    unseen = None if test is None else from_dataset(test, "The test data")
    return sanitize_with(model, clean, unseen, relearning_steps, seed, progress)


def sanitize_with(
    model: nn.Module,
    defence: Examples,
    test: Examples | None,
    steps: int | None,
    seed: int,
    progress: Stages | None,
    class_names: Sequence[str] = (),
) -> Sanitized:
    """Give `class_names` if the labels were numbered from names, where a gap shifts them."""
    SanitizerSettings.checked({"relearning_steps": steps})
    if len(defence) < FEWEST_IMAGES:
        raise FedsealError(
            f"{len(defence)} clean images are too few to keep a model's accuracy. Give at least "
            f"{FEWEST_IMAGES}, and best a few thousand."
        )
    scheme = SanitizerScheme()
    scheme.check_task(defence.probe(), is_classifier=True)
    # A finished model is often frozen, and a backdoor may lie in any layer.
    whole = copy_model(model).float().requires_grad_()
    layout = scheme.layout(whole, defence.probe(), None, None)
    if class_names and len(class_names) != layout.classes:
        raise FedsealError(
            f"The images have {len(class_names)} classes, and the model has {layout.classes}. "
            "Give images of each of the model's classes, and of no other."
        )
    require_labels(defence, layout.classes)
    with seeded(seed, "sanitize"):
        defence, test = _shuffled_apart(defence, test)
        server_model = ServerModel(whole, layout, defence, seed)
        given = server_model.with_weights({})
        _require_suitable_images(given, server_model)
        shown = [partial(progress or (lambda *_: None), s) for s in ("Relearning", "Searching")]
        before, relearnt = remove_backdoors(server_model, given, None, steps, *shown)
    before = _named(before, class_names)
    relearnt = replace(relearnt, remaining=_named(relearnt.remaining, class_names))
    if relearnt.fault:
        raise FedsealError(relearnt.fault)
    accuracies = [server_model.accuracy(one, test) for one in (given, relearnt.model)]
    load_weights(model, weights_of(relearnt.model))
    return Sanitized(accuracies[0], accuracies[1], len(test), before, relearnt.remaining)


def _named(found: FoundBackdoor, class_names: Sequence[str]) -> FoundBackdoor:
    return replace(found, target_name=class_names[found.target]) if class_names else found


def _shuffled_apart(defence: Examples, test: Examples | None) -> tuple[Examples, Examples]:
    order = torch.randperm(len(defence))
    if test is not None:
        return defence.subset(order), test.subset(torch.randperm(len(test))[:_MOST_TESTED])
    count = min(len(defence) // _TEST_SHARE, _MOST_SET_ASIDE)
    return defence.subset(order[count:]), defence.subset(order[:count])


def _require_suitable_images(model: nn.Module, server_model: ServerModel) -> None:
    """Relearning on images that the model was not made for would spoil it for its own."""
    some, classes = server_model.defence.first(_JUDGING_IMAGES), server_model.layout.classes
    own = server_model.accuracy(model, some)
    adapted = server_model.accuracy(with_better_statistics(model, server_model), some)
    if own < min(2 / classes, 0.6) or adapted > own + _MOST_GAIN_FROM_STATISTICS:
        raise FedsealError(
            f"The model gets only {own:.0%} of the clean images right, so they do not suit it as "
            "they were read. Check their size and normalisation, and the order of the classes."
        )
