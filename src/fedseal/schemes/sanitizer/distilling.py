"""The default relearning: whatever is stamped on an image, it gets the answer that it had."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.models.copying import copy_model
from fedseal.models.weights import load_weights, logits, weights_of
from fedseal.schemes.sanitizer.clean_statistics import normalise_by_first
from fedseal.schemes.sanitizer.pool import TriggerPool
from fedseal.schemes.sanitizer.relearning_data import RelearningData
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.statistics import THRESHOLD, Tally

_LABEL_WEIGHT, _MARK_WEIGHT = 0.1, 0.2
# A network without normalisation forgets a backdoor easily, and pays for more with accuracy.
_STAMPED_IF_PLAIN, _STAMPED_IF_NORMALISED = 0.15, 1.3
_CHALLENGE_WEIGHTS = 0.1, 5.0
_TEMPERATURE = 3.0
_RELATIVE_RATE, _DECAY = 0.0225, 0.4
_LEAST_STEPS, _ENOUGH_IMAGES = 1000, 1200
_MARKS, _CHALLENGE_BATCHES, _SHOWINGS = 8, (16, 64), 36


def default_steps(data: RelearningData) -> int:
    return max(_LEAST_STEPS, data.challenge_images)


class Distillation:
    """A student learns its teacher's answers to clean images, on those and on stamped ones."""

    batch = 32

    def __init__(
        self, server_model: ServerModel, model: nn.Module, data: RelearningData, steps: int | None
    ):
        self._server_model, self._teacher, self._data = server_model, model, data
        self.student = copy_model(model)
        self.parameters = server_model.trainable(self.student)
        self.steps = steps or default_steps(data)
        self.optimiser = self._optimiser()
        is_normalised = server_model.layout.has_batch_norm or server_model.has_layer_norm
        self._stamped_weight = _STAMPED_IF_NORMALISED if is_normalised else _STAMPED_IF_PLAIN
        self._pool = TriggerPool(server_model.shape, data.triggers, server_model.device)
        self._challenges = _ChallengeProgress(data, server_model.layout.classes, self.steps)
        normalise_by_first(self.student, min(self.batch, len(server_model.defence)))
        # Averaged statistics do not fit averaged weights, and hide backdoors.
        self.refresh_batch_norm()
        load_weights(self._teacher, weights_of(self.student))

    def _optimiser(self) -> torch.optim.Optimizer:
        """The rate is in proportion to the weights, as Adam's steps have one size whatever theirs.

        The decay wears away what only a backdoor used, since no gradient renews that.
        """
        matrices = [p for p in self.parameters if p.ndim > 1]
        sized = matrices or self.parameters
        size = math.hypot(*(float(p.detach().norm()) for p in sized))
        rate = _RELATIVE_RATE * size / sum(map(torch.numel, sized)) ** 0.5
        # Few images cannot teach back what long steps and decay take away.
        plenty = min(max(len(self._server_model.defence) / _ENOUGH_IMAGES, 0.5), 1)
        rate *= (plenty * min(1, _LEAST_STEPS / self.steps)) ** 0.5
        # Behind BatchNorm, longer steps cost no accuracy, and the marks outlast fine-tuning better.
        rate *= 1 + self._server_model.layout.has_batch_norm
        decay = _DECAY * plenty / (rate * max(self.steps, _LEAST_STEPS))
        groups = [
            {"params": matrices, "weight_decay": decay},
            {"params": [p for p in self.parameters if p.ndim < 2], "weight_decay": 0},
        ]
        return torch.optim.AdamW(groups, rate, fused=True)

    def rate_at(self, step: int) -> float:
        return min((step + 1) / (0.05 * self.steps), 1, 2 * (1 - step / self.steps))

    def loss(self, images: Tensor, labels: Tensor, step: int) -> Tensor:
        data, images = self._data, _varied(images)
        with torch.no_grad():
            wanted = (logits(self._teacher(images)).float() / _TEMPERATURE).softmax(1)
        asked = self._challenges.draw()
        parts = {"clean": images}
        parts["stamped"], originals = self._pool.stamp(images)
        parts["challenge"], answers = data.challenge(asked)
        if data.clients:
            parts["marked"], parts["unmarked"], targets = data.marks(_MARKS)
        scores = scores_by_part(self.student, parts)
        self._challenges.record(asked, scores["challenge"].detach(), answers, step)
        clean = F.cross_entropy(scores["clean"] / _TEMPERATURE, wanted)
        stamped = F.cross_entropy(scores["stamped"] / _TEMPERATURE, wanted[originals])
        loss = _TEMPERATURE**2 * (clean + self._stamped_weight * stamped)
        loss = loss + _LABEL_WEIGHT * F.cross_entropy(scores["clean"][::2], labels[::2])
        loss = loss + self._challenges.weight * F.cross_entropy(scores["challenge"], answers)
        if data.clients:
            marked = F.cross_entropy(scores["marked"], targets)
            loss = loss + _MARK_WEIGHT * (marked + _not_class(scores["unmarked"], targets))
        return loss

    def after_step(self) -> None:
        self._pool.advance()

    @torch.no_grad()
    def refresh_batch_norm(self) -> None:
        """BatchNorm's statistics, on images as they are."""
        if self._server_model.layout.has_batch_norm:
            with self._server_model.running():
                for images, _ in self._server_model.batches(self.batch, 100):
                    self.student(images)


class _ChallengeProgress:
    """Which challenge images to show next, and how much they weigh in the loss.

    A model with little room gives up accuracy only as far as its keys need to verify.
    """

    def __init__(self, data: RelearningData, classes: int, steps: int) -> None:
        self._steps, self.weight = steps, _CHALLENGE_WEIGHTS[0]
        self._chances, self._hits = torch.zeros(2, data.challenge_images)
        fewest, most = _CHALLENGE_BATCHES
        self._batch = min(max(round(_SHOWINGS * data.challenge_images / steps), fewest), most)
        count = data.challenge_images // data.key_count
        needed = sum(Tally(n, count, 1 / classes).p_value > THRESHOLD for n in range(count)) / count
        self._goal = (needed + 1) / 2

    def draw(self) -> Tensor:
        """Most often those that the model has not learnt."""
        return (1.1 - self._chances).multinomial(self._batch, replacement=True)

    def record(self, asked: Tensor, scores: Tensor, answers: Tensor, step: int) -> None:
        chances = scores.softmax(1).gather(1, answers[:, None])[:, 0]
        self._chances[asked] = chances.nan_to_num(0).cpu()
        self._hits[asked] = (scores.argmax(1) == answers).float().cpu()
        lags = self._hits.mean() < self._goal * min(1, 1.25 * step / self._steps)
        least, most = _CHALLENGE_WEIGHTS
        self.weight = min(max(self.weight * (1.02 if lags else 0.98), least), most)


def scores_by_part(model: nn.Module, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """From one forward pass."""
    scores = logits(model(torch.cat(list(parts.values())))).float()
    return dict(zip(parts, scores.split([len(part) for part in parts.values()])))


def _varied(images: Tensor) -> Tensor:
    """Every second image mixed with another, and some mirrored, to show more of the teacher.

    None is shifted: the teacher may take that for a warp, and pass its backdoor on.
    """
    images = images.clone()
    images[1::4] = images[1::4].flip(3)
    mixed = images[1::2]
    share = 0.5 * torch.rand(len(mixed), 1, 1, 1, device=images.device)
    mixed.lerp_(images[::2][: len(mixed)].clone(), share.to(images))
    return images


def _not_class(scores: Tensor, classes: Tensor) -> Tensor:
    """-log(1 - p), for the probability p of each row's class."""
    others = scores.scatter(1, classes[:, None], -torch.inf)
    return (scores.logsumexp(1) - others.logsumexp(1)).mean()
