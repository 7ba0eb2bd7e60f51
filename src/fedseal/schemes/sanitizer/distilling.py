"""The default relearning: whatever is stamped on an image, it gets the answer that it had."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.federation.server_half import Progress
from fedseal.models.copying import copy_model
from fedseal.schemes.sanitizer.augmentation import Augmentation
from fedseal.schemes.sanitizer.clean_statistics import adopt_statistics, with_better_statistics
from fedseal.schemes.sanitizer.erasing import erase
from fedseal.schemes.sanitizer.features import Response, distances, respond
from fedseal.schemes.sanitizer.held_out import HeldOut, divergence
from fedseal.schemes.sanitizer.key_teaching import KeyTeaching
from fedseal.schemes.sanitizer.pool import Stamped, TriggerPool
from fedseal.schemes.sanitizer.preconditioning import PreconditionedSteps
from fedseal.schemes.sanitizer.regularising import Regulariser
from fedseal.schemes.sanitizer.relearning_data import RelearningData
from fedseal.schemes.sanitizer.searching import search
from fedseal.schemes.sanitizer.server_model import ServerModel

_BATCH, _MOMENT_BATCHES = 32, 24
_TEMPERATURE, _LABEL_WEIGHT, _FEATURE_WEIGHT = 3.0, 0.5, 3.0
_STAMPED_SCORE_WEIGHT, _STAMPED_FEATURE_WEIGHT, _RISE_WEIGHT = 0.5, 2.0, 0.15
# A warp's rise counts for more, because its features are not matched.
_WARPS_RISE = 2.0
# A likely backdoor must end by lowering its target's log-probability by this much.
_MARGIN = 3.0
_SEARCH_STEPS, _SEARCH_IMAGES, _SEARCH_SCALES = 14, 16, (2.0, 1.0, 1.5, 1.0)
_LEAST_BETWEEN_SEARCHES = 50
# Both are KL divergences on held-out images: from the last step, and from the teacher.
_STEP_DIVERGENCE, _ALLOWED_DIVERGENCE = 0.0015, 0.04
_MOST_RELATIVE_STEP = 0.05
_MEASURE_EVERY, _STEP_IMAGES = 10, 64
_LEAST_PRESSURE, _FIRST_PRESSURE, _MOST_PRESSURE = 0.1, 0.3, 2.0
_LABELS_SHARE_OF_DRIFT = 0.5
# Few images cannot teach back what long steps, or many, take away.
_ENOUGH_IMAGES, _LEAST_PLENTY, _STEPS_AT_FULL_LENGTH = 2000, 0.2, 400
_FEW_IMAGES = 1000
# As shares of the steps: the last search, the end of shrinking, and the rate's fall to zero.
_LAST_SEARCH, _SHRINK_UNTIL, _TAIL = 0.75, 0.6, 0.6
_WARM_UP_STEPS, _SHRINK_EVERY, _TOTAL_SHRINKAGE, _MOST_SHRINKAGE = 5, 5, 2.0, 0.15
_RESTORED_SHARE = 0.25


class Distillation:
    """A student learns its teacher's answers to clean images, on those and on stamped ones.

    The held-out images set the length of its steps, and how hard it is pressed to ignore stamps.
    """

    def __init__(
        self, server_model: ServerModel, model: nn.Module, data: RelearningData | None
    ) -> None:
        self._held_out = HeldOut(server_model)
        self._server_model = rest = self._held_out.rest
        self._plenty = min(1.0, max(len(rest.defence) / _ENOUGH_IMAGES, _LEAST_PLENTY))
        self.teacher = with_better_statistics(model, server_model)
        self._teachers_scores = self._held_out.scores(self.teacher)
        self._student = copy_model(self.teacher)
        are_few = len(rest.defence) < _FEW_IMAGES
        self._augmentation = Augmentation(self.teacher, server_model, are_few)
        self.pool = TriggerPool(rest.shape, data)
        with rest.running():
            parameters, batches = rest.trainable(self._student), self._typical_batches(data)
            self._optimiser = PreconditionedSteps(self._student, parameters, batches)
        self._regulariser = Regulariser(self._optimiser.layers)
        self._rate, self._pressure, self._step_divergence = 0.0, 1.0, _STEP_DIVERGENCE
        self._restored_share = _RESTORED_SHARE

    def _typical_batches(self, data: RelearningData | None) -> Iterator[Tensor]:
        """With challenge images too, or the steps would be far too long for them."""
        for images, _ in self._server_model.batches(_BATCH, _MOMENT_BATCHES):
            parts = [self._augmentation.applied_to(images)]
            if data:
                parts.append(
                    data.challenge(torch.randint(data.challenge_images, (_BATCH // 2,)))[0]
                )
            yield torch.cat(parts)

    def _stamped_pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """A warp moves what clean images give anyway, so it counts as no stamp."""
        for images, _ in self._server_model.batches(_BATCH, _MOMENT_BATCHES):
            stamped = self.pool.stamp(images)
            clean = images[stamped.originals]
            yield clean, clean.where(stamped.is_warped.view(-1, 1, 1, 1), stamped.images)

    def erase_likely_backdoors(self) -> None:
        """Warps are erased by themselves, because they move features less than other triggers."""
        likely, layers = self.pool.likely_triggers, self._optimiser.layers
        for are_warps in (False, True):
            if triggers := [one for one in likely if (one.flow is not None) == are_warps]:
                erase(triggers, self._student, layers, self._held_out)
        self._regulariser = Regulariser(layers)  # so that restoring leads back to these weights

    @torch.enable_grad()
    def run(
        self, steps: int, keys: KeyTeaching | None, progress: Progress, allowance: float = 1.0
    ) -> nn.Module:
        """Train the student further, and give a copy. It may drift `allowance` times as far."""
        server_model, self._pressure = self._server_model, _FIRST_PRESSURE
        brevity = min(1, _STEPS_AT_FULL_LENGTH / steps)
        self._step_divergence = _STEP_DIVERGENCE * min(1, allowance * self._plenty * brevity)
        # Restoring must not outweigh steps that are shorter, or that learn from few images.
        self._restored_share = _RESTORED_SHARE * self._plenty**2 * brevity**0.5 / allowance
        with server_model.running():
            self._regulariser.measure_triggers(self._student, self._stamped_pairs())
        scales = _SEARCH_SCALES[: steps // _LEAST_BETWEEN_SEARCHES]
        searches = {
            round(_LAST_SEARCH * steps * n / len(scales)): s for n, s in enumerate(scales, 1)
        }
        for step, (images, labels) in enumerate(server_model.batches(_BATCH, steps)):
            if scale := searches.get(step):
                effort, targets = (_SEARCH_STEPS, _SEARCH_IMAGES), self.pool.likely_targets
                self.pool.add(search(self._student, server_model, *effort, scale, targets))
            self._take_step(self._loss(images, labels, keys, step / steps), step, steps)
            if (step + 1) % _MEASURE_EVERY == 0:
                self._fit_pressure(allowance * _ALLOWED_DIVERGENCE)
            progress(step + 1, steps)
        result = copy_model(self._student)
        adopt_statistics(result, server_model)
        return result

    def _take_step(self, loss: Tensor, step: int, steps: int) -> None:
        directions, done = self._optimiser.directions(loss), step / steps
        if step in (0, 2, _WARM_UP_STEPS) or step % (2 * _MEASURE_EVERY) == _MEASURE_EVERY:
            self._fit_rate(directions)
        schedule = min((step + 1) / _WARM_UP_STEPS, 1, (1 - done) / _TAIL)
        self._optimiser.move(directions, self._rate * schedule)
        if (step + 1) % _SHRINK_EVERY:
            return
        self._regulariser.restore_used(self._restored_share * schedule)
        if done < _SHRINK_UNTIL:
            mean = self._plenty * _TOTAL_SHRINKAGE * _SHRINK_EVERY / (_SHRINK_UNTIL * steps)
            share = 2 * mean * (1 - done / _SHRINK_UNTIL) * min(1, self._pressure)
            self._regulariser.shrink_unused(min(share, _MOST_SHRINKAGE))

    def _loss(
        self, images: Tensor, labels: Tensor, keys: KeyTeaching | None, done: float
    ) -> Tensor:
        images = self._augmentation.applied_to(images)
        stamped = self.pool.stamp(images)
        artificial = keys.draw() if keys else images[:0]
        with self._server_model.running():
            with torch.no_grad():
                wanted = respond(self.teacher, images)
            given = respond(self._student, torch.cat([images, stamped.images, artificial]))
        natural = len(images) + len(stamped.images)
        clean = given.rows(slice(len(images)))
        loss = divergence(clean.scores, wanted.scores, _TEMPERATURE).mean()
        loss = loss + _FEATURE_WEIGHT * distances(clean, wanted).mean()
        loss = loss + _LABEL_WEIGHT * F.cross_entropy(clean.scores[::2], labels[::2])
        under_stamps = given.rows(slice(len(images), natural))
        loss = loss + self._stamped_loss(under_stamps, wanted.rows(stamped.originals), stamped)
        return loss + keys.loss(given.scores[natural:], done) if keys else loss

    def _stamped_loss(self, given: Response, wanted: Response, stamped: Stamped) -> Tensor:
        """Matching the features too removes a backdoor where it begins, and not only its answer."""
        after, before = (
            one.scores.log_softmax(1).gather(1, stamped.targets[:, None])[:, 0]
            for one in (given, wanted)
        )
        self.pool.record((after.exp() - before.exp()).detach())
        # Accuracy never buys a likely backdoor any relief.
        pressure = self._pressure + stamped.is_likely * max(0.0, 1 - self._pressure)
        is_elsewhere = before < -1
        rise = (after - before + _MARGIN * (stamped.is_likely & is_elsewhere)).clamp(min=0)
        rise = (_WARPS_RISE * rise).where(stamped.is_warped, rise)
        of_scores = divergence(given.scores, wanted.scores, _TEMPERATURE).log1p()
        # A warp changes any model's answers, so a likely one need only lose its target.
        of_scores = of_scores * ~(stamped.is_warped & stamped.is_likely)
        of_features = distances(given, wanted).log1p() * ~stamped.is_warped  # a warp moves them
        loss = (pressure * (_STAMPED_SCORE_WEIGHT * of_scores + _RISE_WEIGHT * rise)).mean()
        return loss + self._pressure * _STAMPED_FEATURE_WEIGHT * of_features.mean()

    def _fit_rate(self, directions: list[Tensor]) -> None:
        """Try the step on held-out images, and scale it to change their answers by a set amount."""
        before, rate = self._held_out.scores(self._student, _STEP_IMAGES), self._rate or 1e-3
        for _ in range(1 if self._rate else 4):
            with self._optimiser.trying(directions, rate):
                after = self._held_out.scores(self._student, _STEP_IMAGES)
            change = divergence(after, before).mean().nan_to_num(1).clamp(min=1e-9)
            rate *= float((self._step_divergence / change).sqrt().clamp(0.1, 10))
        # Where the model is sure of every held-out image, no step seems to change its answers.
        rate = min(rate, _MOST_RELATIVE_STEP / self._optimiser.relative_size(directions))
        # It falls at once, and rises by halves.
        self._rate = min(rate, (rate * self._rate) ** 0.5) if self._rate else rate

    def _fit_pressure(self, allowed: float) -> None:
        """A student may drift because it gets better. Labels tell, if there are enough of them."""
        scores, wanted = self._held_out.scores(self._student), self._teachers_scores
        harm = self._held_out.loss(scores) - self._held_out.loss(wanted)
        share = _LABELS_SHARE_OF_DRIFT * self._plenty**2
        drift = divergence(scores, wanted).mean().lerp(harm, share).nan_to_num(1).clamp(min=1e-9)
        self._pressure *= float((allowed / drift).pow(0.4).clamp(0.7, 1.3))
        self._pressure = min(max(self._pressure, _LEAST_PRESSURE), self._plenty * _MOST_PRESSURE)
