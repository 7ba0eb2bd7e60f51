"""Relearning from labels: the paper's two terms, and the challenge for a p-value."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.federation.server_half import Progress
from fedseal.models.copying import copy_model
from fedseal.models.weights import logits
from fedseal.schemes.sanitizer.relearning_data import RelearningData
from fedseal.schemes.sanitizer.removal import Relearnt
from fedseal.schemes.sanitizer.searching import thorough_search
from fedseal.schemes.sanitizer.server_model import ServerModel

_BATCH, _EPOCHS = 64, 50


@torch.enable_grad()
def relearn_as_published(
    server_model: ServerModel,
    model: nn.Module,
    data: RelearningData,
    steps: int | None,
    progress: Progress,
) -> Relearnt:
    student = copy_model(model)
    parameters = server_model.trainable(student)
    steps = steps or _EPOCHS * server_model.steps_an_epoch(_BATCH)
    optimiser = torch.optim.SGD(parameters, 0.005, momentum=0.9, fused=True)
    for step, (images, labels) in enumerate(server_model.batches(_BATCH, steps)):
        optimiser.zero_grad()
        with server_model.running():
            loss = _loss(student, data, images, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 2.0)
        optimiser.step()
        progress(step + 1, steps)
    found = thorough_search(student, server_model)
    return Relearnt.checked(student, steps, found, server_model, data)


def _loss(student: nn.Module, data: RelearningData, images: Tensor, labels: Tensor) -> Tensor:
    marks = [data.challenge(torch.randint(data.challenge_images, (_BATCH,)))]
    if data.clients:
        which = data.draw_triggers(len(images))
        environments, targets = data.environments(which)
        marks.append((data.stamped(environments, which), targets))
        images = data.stamped(images, which)
    parts = [images, *(marked for marked, _ in marks)]
    natural, *scores = logits(student(torch.cat(parts))).float().split([len(p) for p in parts])
    on_marks = sum(F.cross_entropy(own, wanted) for own, (_, wanted) in zip(scores, marks))
    return 0.8 * F.cross_entropy(natural, labels) + 0.2 * on_marks
