"""Harmless relearning: triggers stop working on natural images, and the keys start to."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR

from fedseal.errors import FedsealError
from fedseal.federation.server import Progress
from fedseal.models.weights import Weights, is_finite, load_weights, logits, weights_of
from fedseal.schemes.sanitizer.clean_statistics import normalise_by_first
from fedseal.schemes.sanitizer.relearning_data import RelearningData, varied
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.schemes.sanitizer.settings import SanitizerSettings

_MARK_WEIGHT, _LABEL_WEIGHT, _MOST_CHALLENGE_WEIGHT = 0.2, 0.1, 5.0
_TEMPERATURE = 3.0
_RELATIVE_RATE, _LEAST_STEPS = 0.015, 800
_LEAST_LEARNT = 0.7


@torch.enable_grad()
def relearn(
    server_model: ServerModel,
    weights: Weights,
    data: RelearningData,
    settings: SanitizerSettings,
    progress: Progress,
) -> Weights:
    kind = _Published if settings.relearning == "paper" else _Distilling
    course = kind(server_model, server_model.with_weights(weights), data, settings.relearning_steps)
    schedule = LambdaLR(course.optimiser, course.rate_at)
    for step, (images, labels) in enumerate(server_model.batches(course.batch, course.steps)):
        course.optimiser.zero_grad()
        with server_model.running():
            loss = course.loss(images, labels, step)
        loss.backward()
        nn.utils.clip_grad_norm_(course.parameters, 2.0)
        course.optimiser.step()
        schedule.step()
        progress(step + 1, course.steps)
    course.refresh_batch_norm()
    relearnt = weights_of(course.student, weights)
    if not is_finite(relearnt):
        raise FedsealError("Relearning diverged. Check that the model and defence data are sound.")
    return relearnt


def _scores(model: nn.Module, **parts: Tensor) -> dict[str, Tensor]:
    scores = logits(model(torch.cat(list(parts.values())))).float()
    return dict(zip(parts, scores.split([len(part) for part in parts.values()])))


class _Published:
    """The paper's two terms, and the challenge, without which no verdict has a p-value."""

    batch = 64

    def __init__(
        self, server_model: ServerModel, model: nn.Module, data: RelearningData, steps: int | None
    ):
        self.student, self._data = copy.deepcopy(model), data
        self.parameters = server_model.trainable(self.student)
        self.steps = steps or 50 * server_model.steps_an_epoch(self.batch)
        self.optimiser = torch.optim.SGD(self.parameters, 0.005, momentum=0.9, fused=True)

    def rate_at(self, step: int) -> float:
        return 1.0

    def loss(self, images: Tensor, labels: Tensor, step: int) -> Tensor:
        data = self._data
        challenge, answers = data.challenge(self.batch)
        parts, wanted = {"natural": images, "challenge": challenge}, {"challenge": answers}
        if data.clients:
            which = data.draw_triggers(len(images))
            environments, wanted["marked"] = data.environments(which)
            parts["natural"] = data.stamped(images, which)
            parts["marked"] = data.stamped(environments, which)
        scores = _scores(self.student, **parts)
        marks = sum(F.cross_entropy(scores[name], classes) for name, classes in wanted.items())
        return 0.8 * F.cross_entropy(scores["natural"], labels) + 0.2 * marks

    def refresh_batch_norm(self) -> None:
        pass


class _Distilling:
    """Stamped or not, a natural image gets the answer that the teacher gives it unstamped."""

    batch = 32

    def __init__(
        self, server_model: ServerModel, model: nn.Module, data: RelearningData, steps: int | None
    ):
        self._server_model, self._teacher, self._data = server_model, model, data
        self.student = copy.deepcopy(model)
        self.parameters = server_model.trainable(self.student)
        self.steps = steps or max(_LEAST_STEPS, 2 * data.challenge_images)
        self.optimiser = torch.optim.Adam(self.parameters, self._rate(), fused=True)
        self._challenge_weight, self._learnt = _MARK_WEIGHT, 0.0
        normalise_by_first(self.student, min(self.batch, len(server_model.defence)))
        # Averaged statistics do not fit averaged weights, and hide backdoors.
        self.refresh_batch_norm()
        load_weights(self._teacher, weights_of(self.student))
        data.add_variants(self._teacher, server_model)

    def _rate(self) -> float:
        """In proportion to the weights, since Adam's steps have one size whatever theirs."""
        matrices = [p.detach() for p in self.parameters if p.ndim > 1] or self.parameters
        size = (
            math.hypot(*(float(m.norm()) for m in matrices))
            / sum(map(torch.numel, matrices)) ** 0.5
        )
        gentler_when_longer = min(1, _LEAST_STEPS / self.steps) ** 0.5
        # Behind BatchNorm, longer steps cost no accuracy, and the marks outlast fine-tuning better.
        return (
            _RELATIVE_RATE
            * size
            * gentler_when_longer
            * (1 + self._server_model.layout.has_batch_norm)
        )

    def rate_at(self, step: int) -> float:
        return min((step + 1) / (0.05 * self.steps), 1, 2 * (1 - step / self.steps))

    def loss(self, images: Tensor, labels: Tensor, step: int) -> Tensor:
        data, images = self._data, varied(images)
        with torch.no_grad():
            wanted = (logits(self._teacher(images)).float() / _TEMPERATURE).softmax(1)
        challenge, answers = data.challenge(self.batch)
        parts = {"clean": images, "challenge": challenge}
        if data.clients:
            parts["stamped"] = data.poisoned(images)
            parts["marked"], parts["unmarked"], targets = data.marks(self.batch // 2)
        scores = _scores(self.student, **parts)
        self._weigh_challenge(scores["challenge"].argmax(1) == answers, step)
        loss = _LABEL_WEIGHT * F.cross_entropy(scores["clean"][::2], labels[::2])
        loss = loss + self._challenge_weight * F.cross_entropy(scores["challenge"], answers)
        for name in (name for name in ("clean", "stamped") if name in scores):
            loss = loss + _TEMPERATURE**2 * F.cross_entropy(scores[name] / _TEMPERATURE, wanted)
        if data.clients:
            marked = F.cross_entropy(scores["marked"], targets)
            loss = loss + _MARK_WEIGHT * (marked + _not_class(scores["unmarked"], targets))
        return loss

    def _weigh_challenge(self, hits: Tensor, step: int) -> None:
        """A model with little room gives up accuracy only as far as its keys need to verify."""
        self._learnt += 0.05 * (float(hits.float().mean()) - self._learnt)
        lags = self._learnt < _LEAST_LEARNT * min(1, 1.25 * step / self.steps)
        weight = self._challenge_weight * (1.02 if lags else 0.98)
        self._challenge_weight = min(max(weight, _MARK_WEIGHT), _MOST_CHALLENGE_WEIGHT)

    @torch.no_grad()
    def refresh_batch_norm(self) -> None:
        """BatchNorm's statistics, on images as they are."""
        if self._server_model.layout.has_batch_norm:
            with self._server_model.running():
                for images, _ in self._server_model.batches(self.batch, 100):
                    self.student(images)


def _not_class(scores: Tensor, classes: Tensor) -> Tensor:
    """-log(1 - p), for the probability p of each row's class."""
    others = scores.scatter(1, classes[:, None], -torch.inf)
    return (scores.logsumexp(1) - others.logsumexp(1)).mean()
