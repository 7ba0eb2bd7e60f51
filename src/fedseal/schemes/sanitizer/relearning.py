"""Harmless relearning: triggers stop working on natural images, and the keys start to."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR

from fedseal.errors import FedsealError
from fedseal.federation.server_half import Progress
from fedseal.models.copying import copy_model
from fedseal.models.weights import Weights, is_finite, weights_of
from fedseal.schemes.sanitizer.distilling import Distillation, scores_by_part
from fedseal.schemes.sanitizer.relearning_data import RelearningData
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.schemes.sanitizer.settings import SanitizerSettings


@torch.enable_grad()
def relearn(
    server_model: ServerModel,
    weights: Weights,
    data: RelearningData,
    settings: SanitizerSettings,
    progress: Progress,
) -> Weights:
    kind = _PublishedRelearning if settings.relearning == "paper" else Distillation
    method = kind(server_model, server_model.with_weights(weights), data, settings.relearning_steps)
    schedule = LambdaLR(method.optimiser, method.rate_at)
    for step, (images, labels) in enumerate(server_model.batches(method.batch, method.steps)):
        method.optimiser.zero_grad()
        with server_model.running():
            loss = method.loss(images, labels, step)
        loss.backward()
        nn.utils.clip_grad_norm_(method.parameters, 2.0)
        method.optimiser.step()
        schedule.step()
        method.after_step()
        progress(step + 1, method.steps)
    method.refresh_batch_norm()
    relearnt = weights_of(method.student, weights)
    if not is_finite(relearnt):
        raise FedsealError("Relearning diverged. Check that the model and defence data are sound.")
    return relearnt


class _PublishedRelearning:
    """Relearning from labels: the paper's two terms, and the challenge for a p-value."""

    batch = 64

    def __init__(
        self, server_model: ServerModel, model: nn.Module, data: RelearningData, steps: int | None
    ):
        self.student, self._data = copy_model(model), data
        self.parameters = server_model.trainable(self.student)
        self.steps = steps or 50 * server_model.steps_an_epoch(self.batch)
        self.optimiser = torch.optim.SGD(self.parameters, 0.005, momentum=0.9, fused=True)

    def rate_at(self, step: int) -> float:
        return 1.0

    def loss(self, images: Tensor, labels: Tensor, step: int) -> Tensor:
        data = self._data
        challenge, answers = data.challenge(torch.randint(data.challenge_images, (self.batch,)))
        parts, wanted = {"natural": images, "challenge": challenge}, {"challenge": answers}
        if data.clients:
            which = data.draw_triggers(len(images))
            environments, wanted["marked"] = data.environments(which)
            parts["natural"] = data.stamped(images, which)
            parts["marked"] = data.stamped(environments, which)
        scores = scores_by_part(self.student, parts)
        marks = sum(F.cross_entropy(scores[name], classes) for name, classes in wanted.items())
        return 0.8 * F.cross_entropy(scores["natural"], labels) + 0.2 * marks

    def after_step(self) -> None:
        pass

    def refresh_batch_norm(self) -> None:
        pass
