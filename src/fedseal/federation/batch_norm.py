"""Finding BatchNorm statistics that would ruin the average, as unscaled inputs give."""

from collections.abc import Iterator, Sequence
from statistics import median_low

from fedseal.models.weights import Weights

_MEAN, _VARIANCE = "running_mean", "running_var"


def is_statistic(name: str) -> bool:
    """BatchNorm's statistics may move far more than weights do."""
    return name.endswith((_MEAN, _VARIANCE))


def outlying_statistics(
    model: Weights, updates: Sequence[Weights], ratio: float, model_is_trained: bool
) -> Iterator[tuple[int, Weights]]:
    """The position of each update with outlying layers, and a typical update of those layers.

    A layer is outlying if its inputs' mean square is `ratio` times the round's median.
    """
    found: dict[int, Weights] = {}
    # A lone update has only the model to be compared with, which lags behind the data.
    bound = ratio if len(updates) > 1 else ratio**2
    for variance in (name for name in model if name.endswith(_VARIANCE) and updates):
        names = [n for n in (variance.removesuffix(_VARIANCE) + _MEAN, variance) if n in model]
        candidates = [{name: update[name] for name in names} for update in updates]
        if model_is_trained:
            candidates.append({name: 0 * model[name] for name in names})
        sizes = [_mean_square(model, candidate) for candidate in candidates]
        usual = median_low(sizes)
        for at in range(len(updates)):
            if sizes[at] > bound * usual > 0:
                found.setdefault(at, {}).update(candidates[sizes.index(usual)])
    yield from sorted(found.items(), key=lambda item: item[0])


def _mean_square(model: Weights, update: Weights) -> float:
    parts = (
        (model[name].cpu().double() + change.cpu()).pow(2 if name.endswith(_MEAN) else 1)
        for name, change in update.items()
    )
    return sum(float(part.mean()) for part in parts)
