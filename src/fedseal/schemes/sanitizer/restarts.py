"""New starts for recovery, from patches that a search finds in the whole upload."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.schemes.sanitizer.candidates import Patches
from fedseal.schemes.sanitizer.recovery import MASK_PENALTY, Search, log_odds
from fedseal.schemes.sanitizer.searching import climb
from fedseal.schemes.sanitizer.server_model import ServerModel

_AREA, _STEPS = 0.02, 10
_JUDGING_IMAGES, _AT_ONCE = 8, 128


def restart_from_patches(search: Search, model: nn.Module, server_model: ServerModel) -> None:
    """Each class's best patch replaces its candidate, if it does better by recovery's own loss.

    In a convolutional network, recovery that began before a backdoor formed stays on faint
    patterns all over the image.
    """
    patches = Patches(len(search.classes), server_model.shape, _AREA, server_model.device)
    groups = F.one_hot(search.classes, server_model.layout.classes).bool()
    climb(model, server_model, patches, groups.to(server_model.device), _STEPS)
    rivals = torch.cat(patches.searched, 1).detach().cpu().logit(eps=0.02)
    rivals[:, 0] = rivals[:, 0].where(rivals[:, 0] > -3.5, -6)
    ((images, _),) = server_model.batches(_JUDGING_IMAGES, 1)

    def loss(free: Tensor) -> Tensor:
        with server_model.running():
            odds = log_odds(model, free, search.classes, images, _AT_ONCE)
        return MASK_PENALTY * free[:, 0].sigmoid().sum((1, 2)) - F.logsigmoid(odds).mean(1)

    search.free = rivals.where((loss(rivals) < loss(search.free)).view(-1, 1, 1, 1), search.free)
