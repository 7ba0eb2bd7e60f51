"""Whether the clients and the test set have their inputs on one scale."""

from collections import defaultdict

from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.simulation.data.corpus import Corpus
from fedseal.simulation.data.description import sampled_inputs

_SAMPLED = 32
_OTHER_SCALE = 20


def require_one_scale(corpus: Corpus) -> None:
    """Refuses data of which somebody forgot to divide a part by 255, or divided it twice."""
    parts = {
        f"client {client}": corpus.train.subset(owned)
        for client, owned in enumerate(corpus.owners or [])
    }
    parts = (parts or {"the training set": corpus.train}) | {"the test set": corpus.test}
    peaks_by_input: dict[int, dict[str, float]] = defaultdict(dict)
    for name, examples in parts.items():
        for place, batch in enumerate(sampled_inputs(examples, _SAMPLED)):
            if peak := _usual_peak(batch):
                peaks_by_input[place][name] = peak
    for peaks in peaks_by_input.values():
        low, high = min(peaks, key=peaks.__getitem__), max(peaks, key=peaks.__getitem__)
        if peaks[high] > _OTHER_SCALE * peaks[low]:
            raise FedsealError(
                f"Inputs usually reach {peaks[high]:.3g} in {high}, and only {peaks[low]:.3g} in "
                f"{low}. Scale all of them alike, or set data.uneven_scales = 'keep' if they "
                "really differ so much."
            )


def _usual_peak(batch: Tensor) -> float | None:
    """The median of the examples' largest sizes, which an outlier or a blank does not move."""
    if not batch.is_floating_point() or not batch.ndim:
        return None
    peaks = batch.reshape(len(batch), -1).abs().amax(1).float()
    peaks = peaks[peaks.isfinite() & (peaks > 0)]
    return float(peaks.median()) if len(peaks) else None
