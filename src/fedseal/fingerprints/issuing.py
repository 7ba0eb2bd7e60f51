"""`Fingerprinter`: a copy of its own for each recipient, on record before it leaves."""

import logging
import math
import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fedseal.errors import FedsealError, nearest
from fedseal.fingerprints.calibration import highest_strength
from fedseal.fingerprints.copies import lacks_offset, marked_tensors, precise, without_offsets
from fedseal.fingerprints.folder import IssuedModel
from fedseal.fingerprints.marking import (
    Marking,
    model_hash,
    plan_marking,
    require_numbers,
    tensor_hashes,
)
from fedseal.fingerprints.writing import WritableFolder
from fedseal.models.weights import Weights
from fedseal.storage import as_path

log = logging.getLogger("fedseal")
MAX_NAME_LENGTH = 200
_KEPT_COPIES_BYTES = 64 << 20


@dataclass
class _Hashed:
    """The weights seen last, kept so that a model sent to many is hashed only once."""

    weights: Weights
    hashes: dict[str, str]
    sha256: str
    marking: Marking | None = None
    strength: float | None = None
    copies: dict[tuple[str, str], Weights] = field(default_factory=dict)
    """By marking and recipient, while they are small, so that restoring need not remake them."""


class Fingerprinter:
    """Gives each recipient a copy of a model with a secret offset, and keeps the evidence.

    `strength` is the offset's size in standard deviations of each tensor; by default it follows
    the model's size. `budget_mb` caps the unmarked models on disk, and the oldest go first. The
    folder remembers both. Tensors whose names match a pattern in `frozen` get no offset. `secret`
    makes an experiment repeatable, and its results then prove nothing.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        strength: float | None = None,
        *,
        budget_mb: float | None = None,
        frozen: Iterable[str] = (),
        secret: bytes | None = None,
    ) -> None:
        if strength is not None and not (isinstance(strength, int | float) and 0 < strength <= 1):
            raise FedsealError(f"The strength is {strength!r}. Give a number above 0, at most 1.")
        if budget_mb is not None and not (isinstance(budget_mb, int | float) and budget_mb > 0):
            raise FedsealError(f"The disk budget is {budget_mb!r}. Give megabytes above 0.")
        self.folder = as_path(folder)
        self._frozen = (frozen,) if isinstance(frozen, str) else tuple(frozen)
        self._last: _Hashed | None = None
        self._has_warned = False
        self._kept = WritableFolder(self.folder, secret)
        self._kept.change_settings(strength=strength, budget_mb=budget_mb)

    @property
    def public_key(self) -> bytes:
        """The public commitment to this keeper's secret."""
        return self._kept.public_key

    def issue(self, weights: Mapping[str, Tensor], to: str, round: int | None = None) -> Weights:
        """The recipient's own copy. `round` is by default the model's place in the record."""
        recipient = recipient_name(to)
        with self._kept.locked():
            hashed = self._hashed(weights)
            model = self._stored(hashed, weights)
            if recipient not in model.recipients:
                place = list(self._kept.models).index(model.marking.id) + 1
                number = place if round is None else int(round)
                self._kept.add(event="issued", model=model.marking.id, to=recipient, round=number)
        marked = marked_tensors(weights, model.marking, self._kept.secret_of(recipient))
        if (len(hashed.copies) + 1) * sum(t.nbytes for t in marked.values()) <= _KEPT_COPIES_BYTES:
            hashed.copies[model.marking.id, recipient] = {n: t.clone() for n, t in marked.items()}
        return {n: marked[n] if n in marked else t.detach().clone() for n, t in weights.items()}

    def restore(
        self, upload: Mapping[str, Tensor], sender: str, sent: Mapping[str, Tensor]
    ) -> Weights:
        """The upload without its sender's offset. `sent` is the unmarked model it was issued."""
        return self.restore_mean(upload, {sender: 1.0}, sent)

    def restore_mean(
        self, mean: Mapping[str, Tensor], senders: Mapping[str, float], sent: Mapping[str, Tensor]
    ) -> Weights:
        """A weighted mean of uploads without its senders' offsets, for secure aggregation."""
        _require_tensors(mean)
        require_numbers(mean, "the upload")
        total = sum(senders.values())
        if not 0 < total < math.inf:
            raise FedsealError("The senders' weights must add up to a number above 0.")
        hashed = self._hashed(sent)
        copies: Weights = {}
        for sender, weight in senders.items():
            name = recipient_name(sender)
            marking = self._sent_to(name, hashed).marking
            own = hashed.copies.get((marking.id, name))
            own = own or marked_tensors(sent, marking, self._kept.secret_of(name))
            for key, copy in own.items():
                part = copy if len(senders) == 1 else precise(copy) * (weight / total)
                copies[key] = copies[key] + part if key in copies else part
        restored = without_offsets(mean, copies, sent)
        largest = max(copies.keys() & mean.keys(), key=lambda key: copies[key].numel())
        if not self._has_warned and lacks_offset(mean[largest], copies[largest], sent[largest]):
            self._has_warned = True
            log.warning(
                "An upload has lost most of its offset, so taking that off adds noise. A client "
                "must return the copy's weights, and a server must restore before it clips."
            )
        return restored

    def calibrate(
        self, weights: Mapping[str, Tensor], metric: Callable[[Weights], float], loss: float
    ) -> float:
        """Sets, and returns, the highest strength at which copies lose at most `loss` of a metric.

        `metric` scores a set of weights, and higher is better. It is called up to 19 times.
        """
        hashed, frozen = self._hashed(weights), self._frozen_in(weights)

        def trial_copy(strength: float, trial: int) -> Weights:
            marking = plan_marking(hashed.weights, hashed.hashes, strength, frozen)
            return dict(weights) | marked_tensors(weights, marking, bytes([trial]))

        # The metric may load each copy into the very tensors that were given.
        given, weights = weights, {name: t.detach().clone() for name, t in weights.items()}
        try:
            strength = highest_strength(
                lambda s, trial: metric(trial_copy(s, trial)), metric(weights), loss
            )
        finally:
            with torch.no_grad():
                for name, tensor in given.items():
                    tensor.copy_(weights[name])
        self._kept.change_settings(strength=strength)
        return strength

    def remember(self, weights: Mapping[str, Tensor]) -> None:
        """Store a model that uploads went into, if others may see it without its being issued."""
        with self._kept.locked():
            self._stored(self._hashed(weights), weights)

    def _hashed(self, weights: Mapping[str, Tensor]) -> _Hashed:
        _require_tensors(weights)
        last = self._last  # another thread may replace it
        if last is None or not _same(last.weights, weights):
            require_numbers(weights, "the model")
            own = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}
            hashes = tensor_hashes(own)
            last = self._last = _Hashed(own, hashes, model_hash(hashes))
        return last

    def _frozen_in(self, weights: Mapping[str, Tensor]) -> list[str]:
        fixed = [
            n for n, t in weights.items() if isinstance(t, nn.Parameter) and not t.requires_grad
        ]
        return [*self._frozen, *(fixed if len(fixed) < len(weights) else [])]

    def _stored(self, hashed: _Hashed, weights: Mapping[str, Tensor]) -> IssuedModel:
        kept = self._kept
        strength = kept.settings.get("strength")
        if hashed.marking is None or hashed.strength != strength:
            frozen, hashed.strength = self._frozen_in(weights), strength
            hashed.marking = plan_marking(hashed.weights, hashed.hashes, strength, frozen)
        return kept.store(hashed.weights, hashed.marking)

    def _sent_to(self, sender: str, hashed: _Hashed) -> IssuedModel:
        if not (hashed.marking and (hashed.marking.id, sender) in hashed.copies):
            self._kept.catch_up()  # another process may have issued the copy
        models = [m for m in self._kept.models.values() if m.marking.sha256 == hashed.sha256]
        own = [model for model in models if sender in model.recipients]
        if own:
            model = next((model for model in own if model.marking == hashed.marking), own[-1])
            if not model.uploaded:
                with self._kept.locked():
                    self._kept.add(event="uploaded", model=model.marking.id)
            return model
        if sender not in (known := self._kept.recipients):
            raise FedsealError(
                f"The sender '{sender}' is unknown: it was issued no copy. {nearest(sender, known)}"
            )
        raise FedsealError(
            f"'{sender}' was issued no copy of this model. As `sent`, give the unmarked weights "
            "that went into issue(), as they were then."
        )


def recipient_name(given: str) -> str:
    """A name in one spelling, however its accents and outer spaces were typed."""
    name = unicodedata.normalize("NFC", str(given)).strip()
    if not (
        isinstance(given, str | int) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()
    ):
        raise FedsealError(
            f"A recipient's name is one line of 1 to {MAX_NAME_LENGTH} printable characters."
        )
    return name


def _require_tensors(weights: Mapping[str, Tensor]) -> None:
    if not isinstance(weights, Mapping) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in weights.items()
    ):
        raise FedsealError("Give a mapping of names to tensors, such as a model's state_dict().")


def _same(first: Weights, second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(
        tensor.dtype == second[name].dtype and torch.equal(tensor, second[name].cpu())
        for name, tensor in first.items()
    )
