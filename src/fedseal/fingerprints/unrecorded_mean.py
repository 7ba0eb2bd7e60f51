"""Telling colluders from a server's own mean of uploads that it neither restored nor recorded.

Both are trained means of several recipients' last copies, and no test of the weights can separate
them. So nobody is named where the record makes the server's mean likely.
"""

from collections.abc import Sequence
from statistics import median_low

import torch
from torch import Tensor

from fedseal.fingerprints.carried import carried_offsets
from fedseal.fingerprints.correlation import combined
from fedseal.fingerprints.decision import Score
from fedseal.fingerprints.history import History, RecordedModel
from fedseal.fingerprints.offsets import noise
from fedseal.formats.lazy_weights import LazyWeights

_SHOWS = 3.0
_SHOW_TOGETHER = 4.0
_ROUNDS_SEARCHED = 4
_VALUES_COMPARED = 1 << 13
_TENSORS_COMPARED = 16
_DEVIATIONS_OF_CHANCE = 6


def perhaps_senders(history: History, scores: Sequence[Score]) -> set[str]:
    """The last model's recipients, if the scores look like those of a mean of their uploads."""
    last = history.models[-1]
    if not history.may_lack_last_mean or len(last.secrets) < 2:
        return set()
    highest = dict.fromkeys(last.secrets, -float("inf"))
    for score in scores:
        if score.model_id == last.marking.id and score.z > highest[score.recipient]:
            highest[score.recipient] = score.z
    *others, top = sorted(highest.values())
    most_show = median_low([*others, top]) > _SHOWS
    several_show = others[-1] > _SHOW_TOGETHER or combined(others) > _SHOW_TOGETHER
    if most_show or (several_show and _server_averages_unrestored(history)):
        return set(last.secrets)
    return set()


def _server_averages_unrestored(history: History) -> bool:
    """Whether the last model holds offsets of the rounds before that were never taken off."""
    *earlier, last = history.models
    z_scores = []
    for model in earlier[-_ROUNDS_SEARCHED:]:
        secrets = {name: own for name, own in model.secrets.items() if name not in model.restored}
        carried = carried_offsets(last.weights, model.weights, model.marking, secrets)
        z_scores += [found.z for found in carried.values()]
    return max([*z_scores, combined(z_scores)]) > _SHOW_TOGETHER


def is_untrained(suspect: LazyWeights, model: RecordedModel) -> bool:
    """Whether nobody trained the copies that went into a suspect, so that they were no uploads."""
    marked = [name for name in model.marking.scales if name in suspect]
    biases = [name.removesuffix("weight") + "bias" for name in marked if name.endswith("weight")]
    biases = [name for name in biases if name in suspect and name in model.weights]
    if biases:
        return all(
            _is_rounding(_first(suspect, n), _first(model.lazy, n).double(), None) for n in biases
        )
    if model.marking.inherited_offset:  # the head has a second offset
        marked = [name for name in marked if name != model.marking.inherited_offset.tensor]
    marked = [name for name in marked if suspect.entries[name].size > 2 * len(model.secrets)]
    marked = marked[:: max(len(marked) // _TENSORS_COMPARED, 1)]
    return bool(marked) and all(_is_mix_of_copies(_first(suspect, n), n, model) for n in marked)


def _is_mix_of_copies(found: Tensor, name: str, model: RecordedModel) -> bool:
    unmarked = _first(model.lazy, name).double()
    amplitudes = model.marking.amplitudes(name, unmarked)
    offsets = [
        amplitudes * noise(secret, model.marking.id, name, len(unmarked))
        for secret in model.secrets.values()
    ]
    columns = torch.stack(offsets, 1).double()
    if model.marking.parcel:
        return _is_second_noise(found, unmarked, columns, amplitudes)
    return _is_rounding(found, unmarked, columns)


def _is_second_noise(found: Tensor, unmarked: Tensor, offsets: Tensor, amplitudes: Tensor) -> bool:
    """Copies from parcels also hold a noise that the keeper cannot make, as large as the usual.

    Each value counts in units of its offset, so that training shows in the small weights.
    """
    units = amplitudes.abs().clamp(min=0.01 * float(amplitudes.abs().mean()) + 1e-30)
    move, columns = (found.double() - unmarked) / units, offsets / units.view(-1, 1)
    usual = columns @ torch.linalg.lstsq(columns, move[:, None]).solution[:, 0]
    rounding = torch.finfo(found.dtype).eps / 2 * (found.double() / units).norm()
    by_chance = _DEVIATIONS_OF_CHANCE / len(move) ** 0.5
    return bool((move - usual).norm() <= (1 + by_chance) * usual.norm() + rounding)


def _is_rounding(found: Tensor, unmarked: Tensor, offsets: Tensor | None) -> bool:
    """Whether rounding explains how a tensor differs from the unmarked one and any offsets."""
    left = found.double() - unmarked
    if offsets is not None:
        left -= offsets @ torch.linalg.lstsq(offsets, left[:, None]).solution[:, 0]
    return bool(left.norm() <= (torch.finfo(found.dtype).eps / 2 + 1e-6) * found.double().norm())


def _first(weights: LazyWeights, name: str) -> Tensor:
    return weights.first_values(name, _VALUES_COMPARED)
