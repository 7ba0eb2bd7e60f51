"""What a claim of a leak attaches: the least of the unmarked models with which it holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fedseal.disputes.excerpts import excerpt_of
from fedseal.disputes.grounds import Models
from fedseal.disputes.leak_grounds import LeakGrounds
from fedseal.disputes.samples import EXTENTS, WHOLE_MODELS, sampling_of
from fedseal.fingerprints.digests import Digests
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.history import RecordedModel
from fedseal.fingerprints.result import Leak, Trace
from fedseal.fingerprints.sampling import Blocks
from fedseal.fingerprints.stored_models import open_checked
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.models.lora import lora_pairs


@dataclass(frozen=True)
class Attempt:
    """Grounds, and their models as the claim's file would hold them."""

    grounds: LeakGrounds
    stored: Mapping[str, LazyWeights]

    @property
    def models(self) -> Models:
        """As the arbiter will open them."""
        if not self.grounds.has_excerpts:
            return self.stored
        return {sha256: self.grounds.opened(own, sha256) for sha256, own in self.stored.items()}


def attempts(
    keeper: KeeperFolder, models: Sequence[RecordedModel], found: Trace, leaks: Sequence[Leak]
) -> Iterator[Attempt]:
    """The one that reveals least comes first.

    Each has the leaked copy's model and all later ones. Earlier ones come in only after that.
    """
    ids = [model.marking.id for model in models]
    earliest = min(ids.index(leak.model_id) for leak in leaks)
    layers = {name for leak in leaks for name in keeper.models[leak.model_id].marking.scales}
    choices = [
        [model for model in models[start:] if not layers.isdisjoint(model.marking.scales)]
        for start in dict.fromkeys([earliest, 0])
    ]
    is_by_weights = found.method == "weights"
    # Queries run the whole model, and an adapter's factors are fitted whole.
    if is_by_weights and not any(lora_pairs(model.lazy) for model in choices[-1]):
        hashes = {model.marking.sha256 for model in choices[-1]}
        digests = {own: open_checked(keeper.model_path(own), own)[1] for own in hashes}
        for number in range(WHOLE_MODELS + 1, len(EXTENTS)):
            for needed in choices:
                if all(digests[model.marking.sha256].pieces for model in needed):
                    grounds = LeakGrounds.of(found, leaks, needed, keeper.repeatable, number)
                    stored = _excerpts(grounds, number, needed, digests)
                    whole = {model.marking.sha256: model.lazy.nbytes for model in needed}
                    if sum(own.nbytes for own in stored.values()) < sum(whole.values()):
                        yield Attempt(grounds, stored)
    for needed in choices:
        is_large = max(model.lazy.size for model in needed) > EXTENTS[WHOLE_MODELS].values
        sample = WHOLE_MODELS if is_large and is_by_weights else None
        grounds = LeakGrounds.of(found, leaks, needed, keeper.repeatable, sample)
        yield Attempt(grounds, {model.marking.sha256: model.lazy for model in needed})


def _excerpts(
    grounds: LeakGrounds, number: int, models: list[RecordedModel], digests: dict[str, Digests]
) -> dict[str, LazyWeights]:
    weights = {model.marking.sha256: model.lazy for model in models}
    samplings = [sampling_of(number, c.secret, c.marking, weights[c.model]) for c in grounds.copies]
    excerpts = {}
    for sha256, own in weights.items():
        blocks: Blocks = {}
        for sampling in samplings:
            for name, ranges in sampling.everything_read(own.shapes).items():
                blocks.setdefault(name, []).extend(ranges)
        excerpts[sha256] = excerpt_of(own, digests[sha256], blocks)
    return excerpts
