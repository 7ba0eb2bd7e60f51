"""The models and secrets against which a suspect is tested. A keeper or a claim supplies them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedseal.errors import CannotCheck, FedsealError
from fedseal.expansion import derive_secret
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.residuals import Unmarked
from fedseal.fingerprints.sampling import OF_A_TRACE, Extent, Sampling


@dataclass(frozen=True, eq=False)
class RecordedModel(Unmarked):
    """An unmarked model, and those of its recipients who are tested."""

    secrets: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    rounds: Mapping[str, int] = field(default_factory=dict)
    """For each recipient, the round in which it was sent its copy."""
    restored: frozenset[str] = frozenset()
    """The recipients whose uploads were restored against it."""
    in_missing_model: frozenset[str] = frozenset()
    """The recipients whose uploads may be in a later model that the history lacks."""


@dataclass(frozen=True)
class History:
    """Unmarked models, oldest first."""

    models: tuple[RecordedModel, ...]
    is_research: bool = False
    """Whether the secret was chosen for a repeatable experiment, and so proves nothing."""
    may_lack_last_mean: bool = False
    """Whether a server may have averaged uploads of the last copies without telling the keeper."""
    damage: tuple[str, ...] = ()
    """What the keeper has lost. If nobody is named, the first of these is the answer."""
    dropped: tuple[str, ...] = ()
    """What the keeper gave up on purpose."""
    screening_seed: bytes = field(default=b"", repr=False)
    folder: Path | None = None
    sampling: Sampling | None = None
    """Which parts of a large model are read. Without it, all of every model is."""

    @property
    def issued(self) -> list[RecordedModel]:
        return [model for model in self.models if model.secrets]

    def within(self, extent: Extent) -> "History":
        """The same test on a secret part of a model's weights, of this extent."""
        return replace(self, sampling=Sampling(extent, self.screening_seed))

    def only(self, model: RecordedModel) -> "History":
        return replace(self, models=(model,), may_lack_last_mean=False)


def history_of(keeper: KeeperFolder, no_uploads: bool = False) -> History:
    """Every model that can still be read. `no_uploads` says that the last copies never returned."""
    damage = _unrecorded_files(keeper)
    in_missing_model = frozenset(keeper.recipients if damage else keeper.awaiting_aggregate)
    models: list[RecordedModel] = []
    for issued in reversed([model for model in keeper.models.values() if model.stored]):
        try:
            weights = issued.weights()
        except FedsealError as error:
            damage.append(str(error))
            in_missing_model = frozenset(keeper.recipients)
            continue
        model = RecordedModel(
            weights,
            issued.marking,
            secrets=keeper.secrets_of(issued.recipients),
            rounds=dict(issued.recipients),
            restored=frozenset(issued.restored),
            in_missing_model=in_missing_model,
        )
        models.insert(0, model)
    if not any(model.secrets for model in models):
        empty = f"{keeper.path} holds no model of which a copy was issued."
        raise CannotCheck(damage[0] if damage else empty)
    return History(
        tuple(models),
        is_research=keeper.repeatable,
        may_lack_last_mean=not no_uploads,
        damage=tuple(damage),
        dropped=_dropped(keeper),
        screening_seed=derive_secret(keeper.secret, "screening"),
        folder=keeper.path,
    ).within(OF_A_TRACE)


def _unrecorded_files(keeper: KeeperFolder) -> list[str]:
    recorded = {model.path for model in keeper.models.values()}
    files = [f for f in sorted(keeper.path.glob("models/[!.]*.safetensors")) if f not in recorded]
    if not files:
        return []
    return [
        f"The record {keeper.record.path} does not list {len(files)} of the models beside it, "
        f"such as {files[0].name}, so it may be an old backup. Put the newest record back. If "
        "that is lost, issue each of those models to its recipients again, oldest first and with "
        "the same settings: that gives the same copies, and puts them on record."
    ]


def _dropped(keeper: KeeperFolder) -> tuple[str, ...]:
    rounds = [r for m in keeper.models.values() if not m.stored for r in m.recipients.values()]
    if not rounds:
        return ()
    return (
        f"The disk budget dropped the models of rounds {min(rounds)} to {max(rounds)}, so their "
        "copies cannot be traced.",
    )
