"""`Fingerprinter`: a copy of its own for each recipient, on record before it leaves."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.default_device import ignores_default_device
from fedseal.errors import FedsealError, nearest
from fedseal.fingerprints.calibration import highest_strength
from fedseal.fingerprints.carried import MOST_OF_AN_OFFSET, require_no_offset
from fedseal.fingerprints.copies import marked_tensors, precise, without_offsets
from fedseal.fingerprints.cost import Cost
from fedseal.fingerprints.digests import Digests, digests_of, whole_digests
from fedseal.fingerprints.folder import IssuedModel, KeeperFolder
from fedseal.fingerprints.marking import (
    Marking,
    require_numbers,
)
from fedseal.fingerprints.planning import is_frozen, plan_marking
from fedseal.fingerprints.recipients import recipient_name, release_label
from fedseal.fingerprints.students.trial import Measuring, Trial, too_costly
from fedseal.fingerprints.writing import WritableFolder
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.models.weights import Weights
from fedseal.storage import as_path

log = logging.getLogger("fedseal")
_CACHED_COPIES_BYTES = 64 << 20


@dataclass
class HashedModel:
    """Weights with their hashes, kept so that a model sent to many is hashed only once."""

    weights: LazyWeights
    digests: Digests
    sha256: str
    marking: Marking | None = None
    strength: float | None = None
    copies: dict[tuple[str, str], Weights] = field(default_factory=dict)
    """By marking and recipient, while they are small, so that restoring need not remake them."""
    trial: Trial | None = None

    @staticmethod
    def of(weights: LazyWeights, keeper: KeeperFolder) -> "HashedModel":
        digests = digests_of(weights, lambda name, part: require_numbers({name: part}, "the model"))
        # The hash seeds the offsets, so a model that an older fedseal issued keeps the one it had.
        if digests.pieces and (older := keeper.hashed_whole() - {digests.sha256}):
            whole = whole_digests(weights)
            digests = whole if whole.sha256 in older else digests
        return HashedModel(weights, digests, digests.sha256)


@ignores_default_device
class Fingerprinter:
    """Gives each recipient a copy of a model with a secret offset, and keeps the evidence.

    Args:
        folder: Where the secret, the record and the unmarked models are kept. It is made if it is
            new, and remembers the strength and the budget.
        strength: The offset's size as a share of each weight. By default it follows the model's
            size and kind.
        budget_mb: A cap on the unmarked models on disk. The oldest go first, and their copies can
            then not be traced.
        frozen: Patterns of the names of public tensors, which get no offset.
        secret: Makes an experiment repeatable. Its results then prove nothing.

    Raises:
        FedsealError: An option is out of range, or the folder is damaged or cannot be written.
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
        self._last: HashedModel | None = None
        self._has_warned = False
        self._keeper = WritableFolder(self.folder, secret)
        self._keeper.change_settings(strength=strength, budget_mb=budget_mb)

    @property
    def public_key(self) -> bytes:
        """The public commitment to this keeper's secret."""
        return self._keeper.public_key

    def issue(
        self,
        weights: Mapping[str, Tensor],
        to: str,
        round: int | None = None,
        *,
        label: str | None = None,
        list_again: bool = True,
        model: str | nn.Module | None = None,
        examples: Any = None,
        loss: float | None = None,
    ) -> Weights:
        """Makes the recipient's own copy, and records the delivery.

        Args:
            weights: The unmarked model, such as a `state_dict()`.
            to: The recipient's name.
            round: The number to record. By default it is the model's place in the record.
            label: The name of the release, which `fedseal.copies` lists.
            list_again: Whether a copy that the recipient has already is listed as a re-send. Give
                False to remake a copy that you will not send.
            model: The architecture of a classifier. With `examples`, the copy is measured, and
                gets an offset that students inherit if they are distilled from it.
            examples: 500 or more natural inputs that the model was not trained on, without
                labels: a batch, or the path of a file. Up to 10,000 are used.
            loss: The most points of accuracy that the copy may be expected to lose. With
                `examples` the default is 0.4. `cost_of` gives what was measured.

        Returns:
            The copy, with the names, shapes and types of `weights`.

        Raises:
            FedsealError: The weights are too few to be traced or still carry an offset, or the
                name differs from a known one only in its spelling, or no copy keeps within `loss`.
        """
        recipient, label = recipient_name(to), release_label(label)
        measuring = Measuring.of(model, examples, loss)
        with self._keeper.locked():
            hashed = self._hashed(weights)
            issued = self._model_for(recipient, hashed, self._frozen_in(weights), measuring)
            if list_again or recipient not in issued.recipients:
                self._keeper.add_delivery([issued], recipient, round=round, label=label)
        marked = self._marked(weights, issued, recipient)
        copy_bytes = sum(tensor.nbytes for tensor in marked.values())
        if (len(hashed.copies) + 1) * copy_bytes <= _CACHED_COPIES_BYTES:
            hashed.copies[issued.marking.id, recipient] = {n: t.clone() for n, t in marked.items()}
        return {n: marked[n] if n in marked else t.detach().clone() for n, t in weights.items()}

    def cost_of(self, recipient: str) -> Cost:
        """Gives what was measured of the last copy that a recipient was issued with examples.

        Args:
            recipient: The name to which the copy was issued.

        Returns:
            The expected loss of accuracy, and how many labels the copy changes.

        Raises:
            FedsealError: No copy of this recipient's was measured.
        """
        name = recipient_name(recipient)
        self._keeper.catch_up()
        for delivery in reversed(self._keeper.deliveries):
            for marking in delivery.markings if delivery.recipient == name else ():
                if cost := self._keeper.models[marking].costs.get(name):
                    return cost
        raise FedsealError(f"No copy for '{name}' was measured. Issue it with model and examples.")

    def restore(
        self, upload: Mapping[str, Tensor], sender: str, sent: Mapping[str, Tensor]
    ) -> Weights:
        """Takes a sender's offset off its upload. Do this before clipping or averaging.

        Args:
            upload: The weights that the sender trained from its copy.
            sender: The name to which that copy was issued.
            sent: The unmarked model that went into `issue`.

        Returns:
            The upload without the offset.

        Raises:
            FedsealError: The sender got no copy of `sent`, or the upload is malformed.
        """
        return self.restore_mean(upload, {sender: 1.0}, sent)

    def restore_mean(
        self, mean: Mapping[str, Tensor], senders: Mapping[str, float], sent: Mapping[str, Tensor]
    ) -> Weights:
        """Takes the senders' offsets off a weighted mean of uploads, for secure aggregation.

        Args:
            mean: The weighted mean of the uploads.
            senders: The weight of each sender in that mean.
            sent: The unmarked model that went into `issue`.

        Returns:
            The mean without the offsets.

        Raises:
            FedsealError: A sender got no copy of `sent`, or the mean is malformed.
        """
        _require_tensors(mean)
        require_numbers(mean, "the upload")
        total = sum(senders.values())
        if not 0 < total < math.inf:
            raise FedsealError("The senders' weights must add up to a number above 0.")
        hashed = self._hashed(sent)
        copies: Weights = {}
        answered: list[tuple[IssuedModel, str]] = []
        for sender, weight in senders.items():
            name = recipient_name(sender)
            model = self._sent_to(name, hashed)
            answered.append((model, name))
            own = hashed.copies.get((model.marking.id, name))
            own = own or self._marked(sent, model, name)
            for key, copy in own.items():
                part = copy if len(senders) == 1 else precise(copy) * (weight / total)
                copies[key] = copies[key] + part.to(copies[key].device) if key in copies else part
        restored, share = without_offsets(mean, copies, sent)
        if share < MOST_OF_AN_OFFSET and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The upload of %s holds %.0f%% of its offset, so only that was taken off. That is "
                "right for a client that blends in its own model. Otherwise check `sender` and "
                "`sent`, and that the server does restore before it clips.",
                ", ".join(name for _, name in answered),
                100 * share,
            )
        with self._keeper.locked():
            for model, name in answered:
                self._keeper.add_upload(model, name)
        return restored

    def calibrate(
        self, weights: Mapping[str, Tensor], metric: Callable[[Weights], float], loss: float
    ) -> float:
        """Sets the highest strength at which copies lose at most `loss` of a metric.

        Args:
            weights: The unmarked model.
            metric: Scores a set of weights, where higher is better. It is called up to 19 times.
            loss: How much of the metric a copy may lose.

        Returns:
            The strength, which the folder remembers.

        Raises:
            FedsealError: Even the lowest strength loses more.
        """
        hashed, frozen = self._hashed(weights), self._frozen_in(weights)

        def trial_copy(strength: float, trial: int) -> Weights:
            marking = plan_marking(hashed.weights, hashed.digests.tensors, strength, frozen)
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
        self._keeper.change_settings(strength=strength)
        return strength

    def remember(self, weights: Mapping[str, Tensor]) -> None:
        """Records a model that uploads went into and that is not issued, such as the last.

        Args:
            weights: The aggregate. Tracing needs it to tell a leak from an upload.

        Raises:
            FedsealError: The weights hold NaN, or exceed the disk budget.
        """
        with self._keeper.locked():
            self._stored(self._hashed(weights), self._frozen_in(weights))

    def _marked(self, weights: Mapping[str, Tensor], model: IssuedModel, recipient: str) -> Weights:
        secret = self._keeper.secret_of(recipient)
        return marked_tensors(weights, model.marking, secret, model.inherited_share(recipient))

    def _model_for(
        self,
        recipient: str,
        hashed: HashedModel,
        frozen: list[str],
        measuring: Measuring | None = None,
    ) -> IssuedModel:
        """The model on record, of which the recipient is to get a copy."""
        model = self._sent_before(recipient, hashed, frozen)
        cost = model.costs.get(recipient) if model else None
        if model and (measuring is None or (cost and cost.loss <= measuring.loss)):
            return model
        self._keeper.known.require_distinct(recipient)
        require_no_offset(self._keeper, hashed.weights, hashed.sha256)
        if measuring is not None:
            return self._measured(recipient, hashed, frozen, measuring)
        markings = (known.marking for known in self._keeper.models.values())
        if any(marking.sha256 == hashed.sha256 and marking.inherited for marking in markings):
            raise FedsealError(
                "This model was issued with examples. Without them, students of a new copy for "
                f"'{recipient}' could not be traced. Give the architecture and the examples again, "
                "or issue ordinary copies from another keeper's folder."
            )
        return self._stored(hashed, frozen)

    def _measured(
        self, recipient: str, hashed: HashedModel, frozen: list[str], measuring: Measuring
    ) -> IssuedModel:
        """Puts the model and the copy's cost on record, once the copy is known to be good."""
        ordinary, loss = self._planned(hashed, frozen), measuring.loss
        if hashed.trial is None or not hashed.trial.fits(measuring, ordinary):
            hashed.trial = Trial(measuring, hashed.weights, ordinary)

        def at(strength: float) -> Marking:
            return plan_marking(hashed.weights, hashed.digests.tensors, strength, frozen)

        may_weaken = self._keeper.settings.get("strength") is None
        marking = self._inherited_on_record(ordinary, loss)
        marking = marking or hashed.trial.plan(loss, at if may_weaken else None)
        known = self._keeper.models.get(marking.id)
        cost = known.costs.get(recipient) if known else None
        cost = cost or hashed.trial.cost(marking, self._keeper.secret_of(recipient), loss)
        if cost.loss > loss:
            raise too_costly(marking, cost.loss, loss)
        model = self._keeper.store(hashed.weights, hashed.digests, marking)
        if recipient not in model.costs:
            self._keeper.add_cost(model, recipient, cost)
        return model

    def _inherited_on_record(self, ordinary: Marking, loss: float) -> Marking | None:
        """Later recipients share it, since another machine would find slightly other directions."""
        for model in reversed(self._keeper.models.values()):
            marking, offset = model.marking, model.marking.inherited_offset
            is_alike = (
                marking.scales.keys() == ordinary.scales.keys() and model.has_current_settings
            )
            if (
                marking.sha256 == ordinary.sha256
                and is_alike
                and offset
                and offset.most_loss == loss
            ):
                return marking
        return None

    def _hashed(self, weights: Mapping[str, Tensor]) -> HashedModel:
        _require_tensors(weights)
        last = self._last  # another thread may replace it
        if last is None or not _same(last.weights, weights):
            own = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}
            last = self._last = HashedModel.of(LazyWeights.unchecked(own), self._keeper)
        return last

    def _frozen_in(self, weights: Mapping[str, Tensor]) -> list[str]:
        """Where `keep_vars=True` tells parameters from buffers, only trained parameters count."""
        parameters = {n for n, tensor in weights.items() if isinstance(tensor, nn.Parameter)}
        trained = {name for name in parameters if weights[name].requires_grad} or parameters
        layers = {name for name in weights.keys() - parameters if name.endswith("weight")}
        return [*self._frozen, *(weights.keys() - trained - layers if trained else ())]

    def _stored(self, hashed: HashedModel, frozen: list[str]) -> IssuedModel:
        return self._keeper.store(hashed.weights, hashed.digests, self._planned(hashed, frozen))

    def _planned(self, hashed: HashedModel, frozen: list[str]) -> Marking:
        strength = self._keeper.settings.get("strength")
        if hashed.marking is None or hashed.strength != strength:
            hashed.strength = strength
            hashed.marking = plan_marking(hashed.weights, hashed.digests.tensors, strength, frozen)
        return hashed.marking

    def _sent_before(
        self, recipient: str, hashed: HashedModel, frozen: list[str]
    ) -> IssuedModel | None:
        """Asking again gives the same copy, since two that differ could be averaged."""
        for model in reversed(self._keeper.models.values()):
            marking = model.marking
            if marking.sha256 == hashed.sha256 and recipient in model.recipients:
                marks_frozen = any(is_frozen(name, frozen) for name in marking.scales)
                if model.has_current_settings and not marks_frozen and not marking.parcel:
                    return self._keeper.store(hashed.weights, hashed.digests, marking)
        return None

    def _sent_to(self, sender: str, hashed: HashedModel) -> IssuedModel:
        if not (hashed.marking and (hashed.marking.id, sender) in hashed.copies):
            self._keeper.catch_up()  # another process may have issued the copy
        models = [m for m in self._keeper.models.values() if m.marking.sha256 == hashed.sha256]
        own = [model for model in models if sender in model.recipients]
        if own and sender in own[-1].costs:
            return own[-1]
        if own:
            return next((model for model in own if model.marking == hashed.marking), own[-1])
        if sender not in (known := self._keeper.recipients):
            raise FedsealError(
                f"The sender '{sender}' is unknown: it was issued no copy. {nearest(sender, known)}"
            )
        raise FedsealError(
            f"'{sender}' was issued no copy of this model. As `sent`, give the unmarked weights "
            "that went into issue(), as they were then."
        )


def _require_tensors(weights: Mapping[str, Tensor]) -> None:
    if not isinstance(weights, Mapping) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in weights.items()
    ):
        raise FedsealError("Give a mapping of names to tensors, such as a model's state_dict().")


def _same(first: LazyWeights, second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(
        tensor.dtype == second[name].dtype and torch.equal(tensor, second[name].cpu())
        for name, tensor in first.items()
    )
