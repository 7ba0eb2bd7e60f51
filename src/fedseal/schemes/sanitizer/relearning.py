"""Harmless relearning: triggers stop working on natural images, and the keys start to."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from fedseal.errors import FedsealError
from fedseal.federation.server import Progress
from fedseal.models.weights import Weights, is_finite, logits, weights_of
from fedseal.schemes.sanitizer.lessons import K, Lessons
from fedseal.schemes.sanitizer.settings import SanitizerSettings
from fedseal.schemes.sanitizer.workbench import Workbench

_BATCH, _PAPER_RATE, _PAPER_EPOCHS = 64, 0.005, 50
K.update(
    opt="adam",
    lr=3e-4,
    mark=0.2,
    chal=0.2,
    noise=0.0,
    label=0.1,
    mix=1.0,
    envs=16,
    nchal=64,
    stamp=1.0,
    temp=2.0,
    nst=64,
    ncl=64,
    steps=0,
    aug=0,
    anchor=0.0,
    splice=0,
    freeze=0,
)
Loss = Callable[[Tensor, Tensor], Tensor]


@torch.enable_grad()
def relearn(
    bench: Workbench,
    weights: Weights,
    lessons: Lessons,
    settings: SanitizerSettings,
    progress: Progress,
) -> Weights:
    teacher = bench.holding(weights)
    student = copy.deepcopy(teacher)
    parameters = bench.trainable(student)
    if K["freeze"]:
        for p in parameters[: K["freeze"]]:
            p.requires_grad_(False)
        parameters = parameters[K["freeze"] :]
    optimiser: torch.optim.Optimizer
    if settings.relearning == "paper":
        steps = settings.relearning_steps or _PAPER_EPOCHS * bench.steps_an_epoch(_BATCH)
        optimiser = torch.optim.SGD(parameters, _PAPER_RATE, momentum=0.9, fused=True)
        loss_of, rate, noise = partial(_published_loss, student, lessons), (lambda _: 1.0), 0.0
    else:
        steps = K["steps"] or settings.relearning_steps or max(1000, 2 * lessons.challenge_images)
        if K["opt"] == "adam":
            optimiser = torch.optim.Adam(parameters, K["lr"], fused=True)
        else:
            optimiser = torch.optim.SGD(parameters, K["lr"], momentum=0.9, fused=True)
        loss_of, noise = partial(_distilling_loss, student, teacher, lessons), K["noise"]
        rate = lambda step: min((step + 1) / (0.05 * steps), 1, 2 * (1 - step / steps))
        _normalise_by_clean_images(student, min(K["ncl"], len(bench.defence)))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, rate)
    for step, (images, labels) in enumerate(bench.batches(K["ncl"], steps)):
        optimiser.zero_grad()
        with _shaken(parameters, noise):
            with bench.running():
                loss = loss_of(images, labels)
            loss.backward()
        nn.utils.clip_grad_norm_(parameters, 2.0)
        optimiser.step()
        if K["anchor"]:
            with torch.no_grad():
                torch._foreach_lerp_(parameters, bench.trainable(teacher), K["anchor"] * rate(step))
        schedule.step()
        progress(step + 1, steps)
    if settings.relearning == "distil" and bench.layout.has_batch_norm:
        with torch.no_grad(), bench.running():  # the statistics of the weights without noise
            for images, _ in bench.batches(K["ncl"], 100):
                student(images)
    relearnt = weights_of(student, weights)
    if not is_finite(relearnt):
        raise FedsealError("Relearning diverged. Check that the model and defence data are sound.")
    return relearnt


def _scores(model: nn.Module, **parts: Tensor) -> dict[str, Tensor]:
    scores = logits(model(torch.cat(list(parts.values())))).float()
    return dict(zip(parts, scores.split([len(part) for part in parts.values()])))


def _published_loss(model: nn.Module, lessons: Lessons, images: Tensor, labels: Tensor) -> Tensor:
    """The paper's two terms, and the challenge, without which no verdict has a p-value."""
    challenge, answers = lessons.challenge(_BATCH)
    if not lessons.clients:
        scores = _scores(model, natural=images, challenge=challenge)
        marks = F.cross_entropy(scores["challenge"], answers)
    else:
        which = lessons.draw_triggers(len(images))
        environments, targets = lessons.environments(which)
        scores = _scores(
            model,
            natural=lessons.stamped(images, which),
            marked=lessons.stamped(environments, which),
            challenge=challenge,
        )
        marks = F.cross_entropy(scores["marked"], targets)
        marks = marks + F.cross_entropy(scores["challenge"], answers)
    return 0.8 * F.cross_entropy(scores["natural"], labels) + 0.2 * marks


def _distilling_loss(
    student: nn.Module, teacher: nn.Module, lessons: Lessons, images: Tensor, labels: Tensor
) -> Tensor:
    """Stamped or not, a natural image gets the answer that the teacher gives it unstamped."""
    # Blends of two images show far more of the teacher than the few defence images do.
    share = torch.rand(len(images), 1, 1, 1, device=images.device) * 0.5 * K["mix"]
    share[::2] = 0
    if K["aug"]:
        dy, dx = torch.randint(-K["aug"], K["aug"] + 1, (2,)).tolist()
        moved = images[1::2].roll((dy, dx), (2, 3))
        moved[::2] = moved[::2].flip(3)
        images = images.clone()
        images[1::2] = moved
    if K["splice"]:
        from fedseal.marks.challenge import enlarge

        share = share * 2 * enlarge(torch.rand(len(images), 1, 3, 3).round(), images.shape[1:])
    images = torch.lerp(images, images.roll(1, 0), share)
    with torch.no_grad():
        wanted = (logits(teacher(images)).float() / K["temp"]).softmax(1)
    challenge, answers = lessons.challenge(K["nchal"])
    parts = {"clean": images, "challenge": challenge}
    if lessons.clients:
        which = lessons.draw_triggers(K["envs"])
        environments, targets = lessons.environments(which)
        others, unlike = lessons.strangers_to(which)
        unlike[::2] = False
        foreign = lessons.roughly_stamped(environments, others, K["wshift"])
        n = K["nst"]
        parts["stamped"] = lessons.roughly_stamped(
            images[:n], lessons.draw_triggers(len(images[:n])), K["shift"]
        )
        parts["marked"] = lessons.roughly_stamped(environments, which, K["wshift"])
        parts["marked"][::4] = lessons.stamped(environments[::4], which[::4])
        parts["unmarked"] = torch.where(unlike[:, None, None, None], foreign, environments)
    scores = _scores(student, **parts)
    T = K["temp"]
    loss = T * T * F.cross_entropy(scores["clean"] / T, wanted)
    loss = loss + K["label"] * F.cross_entropy(scores["clean"][::2], labels[::2])
    loss = loss + K["chal"] * F.cross_entropy(scores["challenge"], answers)
    if lessons.clients:
        loss = loss + K["stamp"] * T * T * F.cross_entropy(scores["stamped"] / T, wanted[:n])
        marks = F.cross_entropy(scores["marked"], targets) + _not_class(scores["unmarked"], targets)
        loss = loss + K["mark"] * marks
    return loss


def _not_class(scores: Tensor, classes: Tensor) -> Tensor:
    """-log(1 - p), for the probability p of each row's class."""
    others = scores.scatter(1, classes[:, None], -torch.inf)
    return (scores.logsumexp(1) - others.logsumexp(1)).mean()


@contextmanager
def _shaken(parameters: list[nn.Parameter], size: float) -> Iterator[None]:
    """Weights under noise: what is learnt there lies in a wide basin, and outlasts fine-tuning."""
    matrices = [parameter.detach() for parameter in parameters if size and parameter.ndim > 1]
    noises = [
        torch.randn_like(matrix).mul_(size * matrix.square().mean().sqrt()) for matrix in matrices
    ]
    for matrix, noise in zip(matrices, noises):
        matrix.add_(noise)
    yield
    for matrix, noise in zip(matrices, noises):
        matrix.sub_(noise)


def _normalise_by_clean_images(model: nn.Module, count: int) -> None:
    """BatchNorm takes its statistics from a batch's first images, which are clean.

    Later training on clean data would put those statistics back, and the marks must not mind.
    """

    def forward(norm: Any, x: Tensor) -> Tensor:
        clean = x[:count].float()
        axes, shape = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
        mean = clean.mean(axes)
        variance = (clean.square().mean(axes) - mean.square()).clamp(min=0)
        norm.running_mean.lerp_(mean.detach(), 0.05)
        norm.running_var.lerp_(variance.detach(), 0.05)
        scale = (variance + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        shift = (norm.bias if norm.affine else 0) - mean * scale
        return torch.addcmul(shift.view(shape).to(x.dtype), x, scale.view(shape).to(x.dtype))

    for module in model.modules():
        # A subclass may do more than normalise, as timm's do; those keep their statistics.
        is_plain = type(module).forward is _BatchNorm.forward
        if is_plain and module.running_mean is not None and count >= 16:
            module.forward = partial(forward, module)
