"""Defence images that relearning never trains on, and which say what it costs."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.models.weights import logits
from fedseal.schemes.sanitizer.server_model import ServerModel

_SHARE, _MOST, _BATCH = 8, 128, 64


class HeldOut:
    """Sets some defence images aside. `rest` is the server's model with the others."""

    def __init__(self, server_model: ServerModel) -> None:
        order = torch.randperm(len(server_model.defence))
        count = max(1, min(len(order) // _SHARE, _MOST))
        self._images = server_model.defence.fetch(order[:count]).to(server_model.device)
        self._labels = server_model.defence.labels[order[:count]].to(server_model.device)
        self.rest = server_model.with_defence(order[count:] if len(order) > count else order)

    @torch.no_grad()
    def scores(self, model: nn.Module, most: int = _MOST) -> Tensor:
        with self.rest.running():
            return torch.cat([logits(model(x)).float() for x in self._images[:most].split(_BATCH)])

    def loss(self, scores: Tensor) -> Tensor:
        """The cross-entropy of scores for all of these images."""
        return F.cross_entropy(scores, self._labels)


def divergence(scores: Tensor, wanted: Tensor, temperature: float = 1.0) -> Tensor:
    """For each image, the KL divergence of its scores from the wanted ones."""
    given, wanted = ((values / temperature).log_softmax(1) for values in (scores, wanted))
    return temperature**2 * F.kl_div(given, wanted, log_target=True, reduction="none").sum(1)
