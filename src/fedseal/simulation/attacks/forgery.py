"""A false claimant tries secrets until one happens to fit a model."""

from functools import lru_cache
from itertools import count

from fedseal import expansion
from fedseal.models.weights import Weights
from fedseal.records import canonical
from fedseal.registry.keys import Key
from fedseal.watermarks.placement import MIN_BITS
from fedseal.watermarks.weight_mark import Segment, WeightMark

_PARITY = bytes(byte % 2 for byte in range(256))
_IS_POSITIVE = bytes(byte >= 128 for byte in range(256))


@lru_cache(maxsize=1)
def _fitting_secret(placement: str) -> bytes:
    for attempt in count():
        secret = attempt.to_bytes(expansion.SECRET_BYTES)
        seed = expansion.derive_secret(secret, placement)
        bits = expansion.stream(seed, "bits", MIN_BITS).translate(_PARITY)
        if bits == expansion.stream(seed, "matrix/0", MIN_BITS).translate(_IS_POSITIVE):
            break
    return secret


def forge(weights: Weights, victim: Key) -> Key:
    """The cheapest key that verifies: the fewest bits, all read from one positive weight.

    A try then needs hashes and no arithmetic, and about one in a million fits.
    """
    name = next(name for name, t in weights.items() if t.is_floating_point() and (t > 0).any())
    position = int(weights[name].argmax()).to_bytes(4, "little")
    segment = Segment(tensor=name, shape=weights[name].shape, bits=MIN_BITS, positions=position)
    secret = _fitting_secret(canonical({"segments": [segment.plain()]}))
    mark = WeightMark(secret=secret, segments=(segment,))
    return Key(
        scheme=victim.scheme,
        client=victim.client,
        secret=secret,
        federation=victim.federation,
        mark=mark,
    )
