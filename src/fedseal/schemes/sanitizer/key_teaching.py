"""What relearning adds to a model: the keys' challenges, and each client's trigger on its own
environment.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.schemes.sanitizer.relearning_data import RelearningData
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.statistics import THRESHOLD, Tally
from fedseal.watermarks.queries import answering, ask_challenge

_MARK_WEIGHT, _CHALLENGE_WEIGHTS = 1.0, (0.6, 5.0)
_MARKS, _CHALLENGE_BATCHES, _SHOWINGS = 16, (16, 96), 30


class KeyTeaching:
    """Chooses the artificial images of each step, and gives their loss.

    A model with little room gives up accuracy only as far as its keys need to verify.
    """

    def __init__(self, data: RelearningData, classes: int, steps: int) -> None:
        self._data, self._weight = data, _CHALLENGE_WEIGHTS[0]
        self._chances, self._hits = torch.zeros(2, data.challenge_images)
        fewest, most = _CHALLENGE_BATCHES
        self._batch = min(max(round(_SHOWINGS * data.challenge_images / steps), fewest), most)
        count = data.challenge_images // data.key_count
        needed = sum(Tally(n, count, 1 / classes).p_value > THRESHOLD for n in range(count)) / count
        self._goal = (needed + 1) / 2

    def draw(self) -> Tensor:
        """Most often those challenge images that the model has not learnt."""
        self._asked = (1.1 - self._chances).multinomial(self._batch, replacement=True)
        challenge, self._answers = self._data.challenge(self._asked)
        if not self._data.clients:
            return challenge
        marked, unmarked, self._targets = self._data.marks(_MARKS)
        return torch.cat([challenge, marked, unmarked])

    def loss(self, scores: Tensor, done: float) -> Tensor:
        """For the scores of the images last drawn, when a share `done` of the steps is over."""
        challenge, marks = scores[: self._batch], scores[self._batch :]
        self._record(challenge.detach(), done)
        loss = self._weight * F.cross_entropy(challenge, self._answers)
        if not self._data.clients:
            return loss
        marked, unmarked = marks.chunk(2)
        wrong = F.cross_entropy(marked, self._targets) + _not_class(unmarked, self._targets)
        return loss + _MARK_WEIGHT * wrong

    def _record(self, scores: Tensor, done: float) -> None:
        chances = scores.softmax(1).gather(1, self._answers[:, None])[:, 0]
        self._chances[self._asked] = chances.nan_to_num(0).cpu()
        self._hits[self._asked] = (scores.argmax(1) == self._answers).float().cpu()
        lags = self._hits.mean() < self._goal * min(1, 1.25 * done)
        least, most = _CHALLENGE_WEIGHTS
        self._weight = min(max(self._weight * (1.04 if lags else 0.96), least), most)


def _not_class(scores: Tensor, classes: Tensor) -> Tensor:
    """-log(1 - p), for the probability p of each row's class."""
    others = scores.scatter(1, classes[:, None], -torch.inf)
    return (scores.logsumexp(1) - others.logsumexp(1)).mean()


def unlearnt_keys(model: nn.Module, server_model: ServerModel, data: RelearningData) -> list[int]:
    """The clients whose keys would not verify."""
    with server_model.running():
        tallies = {c: ask_challenge(answering(model), own) for c, own in data.challenges.items()}
    return [c for c, tally in tallies.items() if c is not None and tally.p_value > THRESHOLD]
