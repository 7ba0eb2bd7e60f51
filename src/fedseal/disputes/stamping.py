"""`stamp`: having a registry dated by an authority."""

from collections.abc import Sequence
from pathlib import Path

from fedseal.fingerprints.folder import KeeperFolder, find_keeper
from fedseal.registry.keys import Key, key_name, load_key
from fedseal.registry.registry import Registry, load_registry
from fedseal.registry.timestamps import Timestamp, load_certificates, request_stamp


def stamp(
    source: Path, authority: str, certificates: Sequence[Path] = (), timeout: float = 30
) -> tuple[Path, Timestamp]:
    """Adds a timestamp to a registry, and returns its file and the time.

    For a folder with fingerprints, the recipients and models so far are registered first.
    """
    trusted = load_certificates(certificates)
    file = source / "registry.json" if source.is_dir() else source
    keeper = find_keeper(source) if source.is_dir() else None
    registry = _with_fingerprints(file, KeeperFolder(keeper)) if keeper else load_registry(file)
    signed, found = request_stamp(registry, authority, trusted, timeout)
    registry.add_stamp(signed).save(file)
    return file, found


def _with_fingerprints(file: Path, kept: KeeperFolder) -> Registry:
    """A keeper that serves no federation signs a registry of its own."""
    server_file = file.parent / "keys" / key_name(None)
    own = Key(scheme="fingerprints", secret=kept.secret, federation=kept.public_key)
    registry = load_registry(file) if file.exists() else Registry.gather(own, [])
    signer = own if registry.federation == own.federation else load_key(server_file)
    hashes = map(bytes.fromhex, [*kept.commitments().values(), *kept.models])
    return registry.add_fingerprints(signer, kept.public_key, hashes=hashes)
