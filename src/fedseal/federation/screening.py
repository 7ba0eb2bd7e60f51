"""Refusing uploads that are malformed, repeated or absurd, before any scheme looks at them."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from statistics import median_low

import torch
from pydantic import ConfigDict, Field
from torch import Tensor

from fedseal.federation.batch_norm import is_statistic
from fedseal.federation.messages import Upload
from fedseal.models.weights import Weights
from fedseal.settings import Settings

NOT_FINITE = "holds NaN or infinite values"
HUGE = "is far too large an update"
_MAX_SAMPLES = 10**12
_MAX_STATISTIC = 1e12
_REMEMBERED = 200_000


class Screening(Settings):
    """The bounds on an upload."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    clip: float | None = Field(default=None, gt=0)
    """The norm to which a larger update is scaled down. By default none is."""
    max_update_ratio: float = Field(default=20.0, gt=0)
    """An update is refused if its norm is this many times the model's."""
    max_samples_ratio: float = Field(default=10.0, ge=1)
    """A sample count is capped at this many times the round's median."""
    max_statistics_ratio: float = Field(default=20.0, gt=1)
    """BatchNorm statistics are replaced if they are this many times the round's median."""


def norm(weights: Mapping[str, Tensor]) -> float:
    learnt = (t for name, t in weights.items() if t.is_floating_point() and not is_statistic(name))
    return math.hypot(*(float(torch.linalg.vector_norm(tensor)) for tensor in learnt))


def clip_factor(update: Weights, clip: float | None) -> float:
    return clip / size if clip and (size := norm(update)) > clip else 1.0


def capped(samples: float, counts: Sequence[float], settings: Screening) -> float:
    """A sample count, bounded by a multiple of the round's median."""
    return min(samples, settings.max_samples_ratio * median_low(counts[-999:]))


class Screen:
    """Checks each upload's form and size, and remembers it so as to know a replay."""

    def __init__(self, settings: Screening) -> None:
        self.settings = settings
        self._this_round: set[int] = set()
        self._sent_norm: float | None = None
        self._digests: dict[int, None] = {}

    def admit(self, upload: Upload, sent: Weights) -> Weights | str:
        """The upload's difference from what was sent, or the reason to refuse it."""
        if fault := _form_fault(upload.weights, sent):
            return fault
        update = difference(upload.weights, sent)
        size = norm(update)
        statistics = {name: t for name, t in upload.weights.items() if is_statistic(name)}
        # A finite norm proves every weight finite, and spares a pass over them.
        suspects = statistics if math.isfinite(size) else update
        if not all(tensor.isfinite().all() for tensor in suspects.values()):
            return NOT_FINITE
        if self._sent_norm is None:
            self._sent_norm = norm({name: t.nan_to_num(0, 0, 0) for name, t in sent.items()})
        if size > self.settings.max_update_ratio * (self._sent_norm + 1):
            return HUGE
        for name, values in statistics.items():
            if values.abs().max() > _MAX_STATISTIC:
                return HUGE
            if name.endswith("var") and values.min() < 0:
                return f"has a negative variance in {name}"
        digest = _digest(upload.weights, sent)
        if size > 0 and digest in self._digests:
            return "repeats an earlier upload"
        self._digests[digest] = None
        self._this_round.add(upload.client)
        return update

    def envelope_fault(self, upload: Upload, round: int) -> str | None:
        if upload.client in self._this_round:
            return "is the client's second in this round"
        if upload.round != round:
            return f"was not made for round {round}"
        if not isinstance(upload.samples, Real) or not 0 < upload.samples <= _MAX_SAMPLES:
            return "has an impossible sample count"
        return None

    def next_round(self) -> None:
        self._this_round, self._sent_norm = set(), None
        if len(self._digests) > _REMEMBERED:
            self._digests = dict.fromkeys(list(self._digests)[-_REMEMBERED:])

    def state(self) -> Tensor:
        return torch.tensor(list(self._digests), dtype=torch.int64)

    def load_state(self, state: Tensor) -> None:
        self._digests = dict.fromkeys(state.tolist())


def _form_fault(weights: object, sent: Weights) -> str | None:
    if not isinstance(weights, Mapping):
        return "holds no named tensors"
    for name, expected in sent.items():
        tensor = weights.get(name)
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            return f"lacks the tensor {name}"
        if tensor.shape != expected.shape:
            return f"has the wrong shape for {name}"
        if tensor.dtype != expected.dtype:
            return f"has the wrong type for {name}"
    return "holds tensors that were not sent" if len(weights) != len(sent) else None


def difference(weights: Weights, sent: Weights) -> Weights:
    return {
        name: _difference(weights[name].detach().to(before.device), before)
        for name, before in sent.items()
    }


def _difference(after: Tensor, before: Tensor) -> Tensor:
    if not before.is_floating_point():
        return after.long() - before.long()
    change = after.float() - before if before.dtype == torch.bfloat16 else after - before
    # An attention mask may be infinite by design; unchanged, it is no update.
    return change if change.sum().isfinite() else change.where(after != before, 0)


def _digest(weights: Weights, sent: Weights) -> int:
    """Hashes a spread of each tensor's values: enough to know a copy, and cheap for any model."""
    digest = hashlib.sha256()
    for name in sent:
        flat = weights[name].detach().flatten()
        if flat.is_floating_point():
            spread = flat[:: 1 + len(flat) // 4096]
            digest.update(torch.cat([spread, flat.sum()[None]]).float().cpu().numpy().tobytes())
    return int.from_bytes(digest.digest()[:7])
