"""`stamp`: having a registry dated by an authority."""

from collections.abc import Iterable
from pathlib import Path

from fedseal.fingerprints.folder import KeeperFolder, find_keeper
from fedseal.registry.keys import Key, key_name, load_key
from fedseal.registry.registry import Registry, load_registry
from fedseal.registry.timestamps import Timestamp, load_certificates, request_stamp
from fedseal.storage import File, as_path, as_paths


def stamp(
    source: File, authority: str, certificates: File | Iterable[File] = (), timeout: float = 30
) -> Timestamp:
    """Has an authority date a registry, and stores the timestamp in the registry's file.

    Args:
        source: A registry, a run, or a folder of fingerprints. For a folder with fingerprints, its
            recipients and models so far are registered first, in its `registry.json`.
        authority: The URL of an RFC 3161 timestamp service. It sees only the registry's digest.
        certificates: The authority's root certificates, as PEM. Without them, its signature is
            stored and not checked.
        timeout: The seconds to wait for its answer.

    Returns:
        The time, the digest that was dated, and who says so.

    Raises:
        FedsealError: The registry is damaged, or the authority gave no valid timestamp.
    """
    source = as_path(source)
    trusted = load_certificates(as_paths(certificates))
    file = registry_file(source)
    keeper = find_keeper(source) if source.is_dir() else None
    registry = _with_fingerprints(file, KeeperFolder(keeper)) if keeper else load_registry(file)
    signed, found = request_stamp(registry, authority, trusted, timeout)
    registry.add_stamp(signed).save(file)
    return found


def registry_file(source: Path) -> Path:
    return source / "registry.json" if source.is_dir() else source


def _with_fingerprints(file: Path, keeper: KeeperFolder) -> Registry:
    """A keeper that serves no federation signs a registry of its own."""
    server_file = file.parent / "keys" / key_name(None)
    own = Key(scheme="fingerprints", secret=keeper.secret, federation=keeper.public_key)
    registry = load_registry(file) if file.exists() else Registry.gather(own, [])
    signer = own if registry.federation == own.federation else load_key(server_file)
    hashes = map(bytes.fromhex, [*keeper.commitments().values(), *keeper.models])
    return registry.add_fingerprints(signer, keeper.public_key, hashes=hashes)
