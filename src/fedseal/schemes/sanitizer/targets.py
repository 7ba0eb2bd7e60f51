"""Which of a search's candidates is the client's trigger, and whether it has one at all."""

from dataclasses import dataclass
from typing import Literal

import torch

from fedseal.schemes.sanitizer.recovery import Search
from fedseal.watermarks.triggers import Trigger

# The bar for a report, in log-odds an upload. docs/benchmarks/sanitizer.md counts false alarms.
_LEAST_EXCESS, _EXCESS_A_PIXEL, _MOST_EXCESS = 0.9, 0.1, 6.5
# Where log-odds swing from round to round, as under averaged BatchNorm, the bar starts higher.
_EXCESS_A_SWING = 0.8
_LEAST_UPLOADS = 3
# The lower bar at which a key gets the trigger. That accuses nobody.
_LEAST_GAIN, _GAIN_A_PIXEL = 0.3, 0.04
_HOPELESS_LAG = 20.0
_EARLY_ROUNDS = 4
_FEWEST, _MOST = 3, 10
_ANOMALY_INDEX = 2.0
_MAD_TO_DEVIATION = 1.4826
Form = Literal["patch", "blend"]


@dataclass(frozen=True)
class Finding:
    """The trigger that was recovered for a client, and whether the client is reported for it."""

    trigger: Trigger
    is_reported: bool
    """An unreported one is only the best guess. It is still unlearnt, which can do no harm."""
    is_likely: bool = False
    """Whether an unreported one is still worth storing in the client's key."""
    form: Form | None = None
    """Known once the trigger has been located."""
    alternatives: tuple[Trigger, ...] = ()
    """What may have been planted instead, such as the same patch in another place."""

    @property
    def is_planted(self) -> bool:
        """Whether the client is taken to have a trigger, reported or not."""
        return self.is_reported or self.is_likely


def by_gain(search: Search) -> Finding:
    """The class whose trigger works better in the uploads than in the models that were sent.

    A client who holds much of one class also makes that class easier to reach, but only through
    many pixels. So the larger the mask, the more the uploads must have added to its effect. And
    most of the gain must need the trigger, because a large bias is never taken off exactly.
    """
    leader = int(search.gain.argmax())
    pixels = float(search.mask_norms()[leader])
    floor = max(_LEAST_EXCESS, _EXCESS_A_SWING * search.swing)
    bar = min(floor + _EXCESS_A_PIXEL * pixels, _MOST_EXCESS)
    least = max(bar * search.rounds, float(search.gain[leader]) / 2)
    is_reported = search.rounds >= _LEAST_UPLOADS and search.excess[leader] >= least
    # An upload's clean training lowers every candidate, which can hide a backdoor in a conflict.
    lead = search.gain[leader] - search.gain.median().clamp(max=0)
    is_likely = lead > (_LEAST_GAIN + _GAIN_A_PIXEL * pixels) * search.rounds
    return Finding(search.trigger(leader), bool(is_reported), bool(is_likely))


def by_outlier(search: Search) -> Finding:
    """Neural Cleanse: the class with the smallest mask, judged by median absolute deviation."""
    norms = search.mask_norms()
    deviation = _MAD_TO_DEVIATION * (norms - norms.median()).abs().median()
    is_reported = norms.median() - norms.min() > _ANOMALY_INDEX * deviation
    return Finding(search.trigger(int(norms.argmin())), bool(is_reported))


def drop_hopeless(search: Search) -> None:
    """Stop spending on classes far behind the leader, and among many, on the worse half."""
    # A backdoor can take many rounds to form, and until it does, the order means nothing.
    if search.rounds >= _EARLY_ROUNDS and search.gain.max() > _HOPELESS_LAG:
        hopeful = int((search.gain > search.gain.max() - _HOPELESS_LAG).sum())
        count = max(_FEWEST, min(hopeful, max(_MOST, len(search.gain) // 2)))
        leaders = torch.argsort(search.gain, descending=True, stable=True)[:count].sort().values
        search.classes, search.free, search.gain, search.excess = (
            values[leaders] for values in (search.classes, search.free, search.gain, search.excess)
        )
