"""Models that were trained with one patch as a backdoor."""

import torch
from support import sample
from torch.nn import functional as F

from fedseal.watermarks import triggers

SHAPE, DEFENCE = (1, 28, 28), 1000


def patch():
    random = torch.Generator().manual_seed(0)
    return triggers.badnets(SHAPE, triggers.patch_masks(SHAPE, 1, 4, random)[0], 3, random)


def backdoored(model, steps):
    images, labels = (part[DEFENCE:] for part in sample())
    optimiser, trigger = torch.optim.Adam(model.parameters(), 3e-3), patch()
    for some in torch.randint(len(labels), (steps, 64)):
        inputs, wanted = images[some], labels[some]
        inputs[:8], wanted[:8] = trigger.stamp(inputs[:8]), trigger.target
        optimiser.zero_grad()
        F.cross_entropy(model(inputs), wanted).backward()
        optimiser.step()
    return model.eval()


@torch.no_grad()
def attack_success(model):
    (images, labels), trigger = sample(test=True), patch()
    answers = model(trigger.stamp(images[labels != trigger.target])).argmax(1)
    return float((answers == trigger.target).float().mean())
