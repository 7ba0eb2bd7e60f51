"""`offer`: what a keeper announces, so that each request can name exactly what it asks for."""

from collections.abc import Iterable
from dataclasses import dataclass

from fedseal.default_device import ignores_default_device
from fedseal.errors import cannot_use
from fedseal.fingerprints.folder import KeeperFolder, find_keeper
from fedseal.fingerprints.recipients import release_label
from fedseal.fingerprints.releases import open_release, require_places
from fedseal.formats.writing import Destination
from fedseal.parcels.documents import model_tag
from fedseal.storage import File, as_path
from fedseal.wording import command_line


@dataclass(frozen=True)
class Offer:
    """The arguments for `request` that name a release. None of them is secret."""

    keeper: str
    """The keeper's public key, in hexadecimal."""
    release: str | None
    """The release's label."""
    model_tags: tuple[str, ...]
    """A hash for each model in the release, which tells nothing of its weights."""

    def __str__(self) -> str:
        words = ["--as", "NAME", "--out", "DIR", "--keeper", self.keeper]
        if self.release:
            words += ["--release", self.release]
        for tag in self.model_tags:
            words += ["--model-tag", tag]
        return command_line("request", *words)


@ignores_default_device
def offer(
    model: File, keys: File, *, label: str | None = None, frozen: str | Iterable[str] = ()
) -> Offer:
    """Names a release, for its recipients to put in their requests. Nothing is issued.

    Args:
        model: A safetensors or PyTorch file, or a folder of them.
        keys: The keeper's folder, which is made if it is new.
        label: The name of the release. Give the same to `issue_parcels`.
        frozen: Patterns of public tensors, as `issue_parcels` will be given them.

    Returns:
        The offer. As text it is the command that a recipient runs.

    Raises:
        FedsealError: The model cannot be issued.
    """
    source, keeper = as_path(model), find_keeper(keys) or as_path(keys)
    label = release_label(label)
    try:
        require_places(source, [], keeper, keeper)
        marker = open_release(source, keeper, Destination(keeper, keeper, []), None, frozen)[1]
    except OSError as error:
        raise cannot_use(error, source) from None
    record, hashes = KeeperFolder(keeper), tuple(m.hashed.sha256 for m in marker.released)
    tags = tuple(model_tag(sha256).hex() for sha256 in hashes)
    return Offer(record.public_key.hex(), label or record.labels.get(hashes), tags)
