"""The samples of a large model on which a claim of a leak can be tested.

A recipient's sample follows from its secret and the marking's hash, which also decide its noise.
So a claimant who wants another sample gets other noise with it, as with any other secret that it
tries. Its only choice is one of a few extents, and the p-value is corrected for that.
"""

from fedseal.expansion import derive_secret
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.sampling import Extent, Sampling
from fedseal.formats.lazy_weights import LazyWeights

WHOLE_MODELS = 0
"""The number of the sample for which whole models are attached. The others need only excerpts."""
# A claim names its extent by its place here, so only a new version of claims may change these.
EXTENTS = (
    Extent(1 << 25, 256, leading=1 << 24, aligned=1 << 26, further=1 << 29),
    Extent(1 << 18, 16),
    Extent(1 << 22, 256),
    Extent(1 << 22, 256, leading=1 << 23),
    Extent(1 << 18, 16, aligned=1 << 25),
    Extent(1 << 25, 256),
)


def sampling_of(number: int, secret: bytes, marking: Marking, weights: LazyWeights) -> Sampling:
    """That of the recipient with this secret, on the model of its copy."""
    seed = derive_secret(secret, f"sample/{marking.id}")
    if number == WHOLE_MODELS:
        return Sampling(EXTENTS[number], seed)
    return Sampling(EXTENTS[number], seed, weights.only(marking.scales).shapes)
