"""`request`: a recipient asks for a copy that the keeper will never see."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedseal.errors import FedsealError
from fedseal.expansion import SECRET_BYTES
from fedseal.fingerprints.recipients import recipient_name, release_label
from fedseal.formats.writing.destination import require_plain_name
from fedseal.parcels import protocol
from fedseal.parcels.documents import (
    MAX_MODELS,
    SignedRequest,
    Terms,
    key_from_hex,
)
from fedseal.parcels.secret_file import Secret, load_secret
from fedseal.registry.keys import MAX_KEY_BYTES, load_key, public_key
from fedseal.storage import File, as_list, as_path, read_json, write_document


@dataclass(frozen=True)
class Request:
    """What `request` wrote."""

    file: Path
    """The signed request, which goes to the keeper."""
    secret: Path
    """What opens the parcel, and answers a claim. It stays with the recipient."""
    public_key: str
    """The key that signed the request, in hexadecimal. An arbiter needs it from a contract."""
    sha256: str
    """The hash by which the keeper's ledger and a finding name the request."""


def request(
    name: str,
    out: File,
    *,
    keeper: str | None = None,
    release: str | None = None,
    model_tags: str | Iterable[str] = (),
    key: File | None = None,
) -> Request:
    """Asks for a copy that the keeper never sees, so that the keeper cannot stage its leak.

    `offer` gives the keeper the values of `keeper`, `release` and `model_tags` to announce. A
    parcel or a claim that departs from those that the request names is refused.

    Args:
        name: Your name as a recipient.
        out: The folder for NAME.request and NAME.secret.
        keeper: The public key of the keeper whom you ask, in hexadecimal.
        release: The label of the release that you ask for.
        model_tags: The tag of each model in that release, in hexadecimal.
        key: Signs with your key of a federation, or with the key of an earlier request, given as
            its secret. By default a new key is made.

    Returns:
        The two files, and the public key.

    Raises:
        FedsealError: A secret of that name exists, an argument is malformed, or somebody else
            knows the key.
    """
    recipient = recipient_name(name)
    require_plain_name(recipient)
    file, secret_file = (as_path(out) / f"{recipient}.{end}" for end in ("request", "secret"))
    if taken := [path for path in (secret_file, file) if path.exists() or path.is_symlink()]:
        raise FedsealError(
            f"{taken[0]} exists. Each request needs a folder of its own, and its secret must be "
            "kept. To sign with the same key as before, give the earlier secret as --key."
        )
    signing_secret, is_own = _signing_secret(key)
    tags = as_list(model_tags)
    if len(tags) > MAX_MODELS:
        raise FedsealError(f"A request names up to {MAX_MODELS} models.")
    terms = Terms(
        recipient=recipient,
        public_key=public_key(signing_secret),
        keeper=None if keeper is None else _keeper_key(keeper),
        release=release_label(release),
        models=tuple(key_from_hex(tag, "model's tag") for tag in tags) or None,
        made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )
    seed = secrets.token_bytes(SECRET_BYTES)
    signed = signed_request(terms, protocol.Choice.of(seed), signing_secret)
    kept = signing_secret if is_own else None
    Secret(secret=seed, signing_secret=kept, request=signed).save(secret_file)
    write_document(file, signed.plain())
    return Request(file, secret_file, terms.public_key.hex(), signed.digest.hex())


def signed_request(terms: Terms, choice: protocol.Choice, signing_secret: bytes) -> SignedRequest:
    points, proof = choice.commit(terms.context)
    draft = SignedRequest(
        terms=terms, points=b"".join(points), scalar_sum=choice.scalar_sum, proof=proof
    )
    return draft.signed(signing_secret)


def _keeper_key(text: str) -> bytes:
    key = key_from_hex(text, "keeper's public key")
    if not protocol.is_valid(key):
        raise FedsealError("The keeper's public key is mistyped. `fedseal offer` prints it.")
    return key


def _signing_secret(source: File | None) -> tuple[bytes, bool]:
    """The secret, and whether a request's secret file is its home."""
    if source is None:
        return secrets.token_bytes(SECRET_BYTES), True
    path = as_path(source)
    if read_json(path, "key", MAX_KEY_BYTES).get("format") == "fedseal-secret":
        if (earlier := load_secret(path).signing_secret) is None:
            raise FedsealError(f"A federation's key signed the request of {path}. Give that key.")
        return earlier, True
    key = load_key(path)
    if key.research or key.client is None or key.scheme == "sanitizer":
        who = "Anyone can derive" if key.research else "The server knows"
        raise FedsealError(
            f"{who} the key {path}, and could sign a request in your name. Leave --key out, and "
            "a new key is made."
        )
    return key.secret, False
