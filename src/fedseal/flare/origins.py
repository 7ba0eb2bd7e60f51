"""Finding the copy from which a site trained a model that answers no task's model."""

from pathlib import Path

from fedseal.fingerprints.carried import carried_offsets
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.recipients import recipient_name
from fedseal.models.weights import Weights

_LEAST_SCORE = 4.5


def origin_of(upload: Weights, site: str, folder: Path) -> Weights | None:
    """The unmarked model whose offset for `site` is in the upload, of any round or job."""
    keeper, name = KeeperFolder(folder), recipient_name(site)
    secrets, best, origin = keeper.secrets_of([name]), _LEAST_SCORE, None
    for model in keeper.models.values():
        if model.stored and name in model.recipients and model.marking.scales.keys() & upload:
            carried = carried_offsets(upload, model.unchecked_weights(), model.marking, secrets)
            if carried[name].z > best:
                best, origin = carried[name].z, model
    return dict(origin.weights()) if origin else None
