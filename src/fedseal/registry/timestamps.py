"""RFC 3161 timestamps on a registry: asking an authority for one, and checking one offline."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import rfc3161_client as rfc3161
from cryptography import x509

from fedseal.errors import FedsealError, first_line
from fedseal.registry.authority import post_to_authority
from fedseal.registry.entries import Stamp
from fedseal.registry.registry import Registry
from fedseal.registry.timestamp_reply import decode_reply
from fedseal.storage import read_bytes
from fedseal.wording import stated_time

MAX_CERTIFICATE_BYTES = 4 << 20


@dataclass(frozen=True)
class Timestamp:
    """What an authority says: this digest existed at this time.

    Attributes:
        time: The time that the authority signed.
        accuracy: By how much the authority says that its clock may be wrong.
        authority: The subject of the signer's certificate.
        digest: The registry's digest that was stamped.
        signer: The name and the organisation in that certificate, in plain words.
    """

    time: datetime
    accuracy: timedelta
    authority: str
    digest: str
    signer: str = ""

    def __str__(self) -> str:
        return stated_time(self.time)

    def is_before(self, other: "Timestamp") -> bool:
        """Compares two timestamps.

        Args:
            other: The timestamp to compare with.

        Returns:
            Whether this one is earlier by more than both accuracies together.
        """
        return other.time - self.time > self.accuracy + other.accuracy


def load_certificates(paths: Iterable[Path]) -> list[x509.Certificate]:
    """From PEM files, each with one certificate or several."""
    found = []
    for path in paths:
        content = read_bytes(path, "certificate file", MAX_CERTIFICATE_BYTES)
        try:
            found += x509.load_pem_x509_certificates(content)
        except ValueError:
            raise FedsealError(
                f"{path} holds no certificate as PEM text. A binary one is converted by "
                "`openssl x509 -inform der -in FILE`."
            ) from None
    return found


def request_stamp(
    registry: Registry, url: str, trusted: Sequence[x509.Certificate] = (), timeout: float = 30
) -> tuple[Stamp, Timestamp]:
    """The authority is sent the latest digest and a random number, and nothing else."""
    position = len(registry.digests) - 1
    builder = rfc3161.TimestampRequestBuilder().data(registry.hashed_text(position))
    request = builder.hash_algorithm(rfc3161.HashAlgorithm.SHA256).build()
    stamp = Stamp(entries=position, response=post_to_authority(url, request.as_bytes(), timeout))
    return stamp, read_stamp(stamp, registry, trusted, request.nonce)


def read_stamp(
    stamp: Stamp,
    registry: Registry,
    trusted: Sequence[x509.Certificate],
    nonce: int | None = None,
) -> Timestamp:
    """The signature is checked only if there are trusted certificates to check it against."""
    if stamp.entries >= len(registry.digests):
        raise FedsealError("The timestamp is for an entry that the registry does not have.")
    digest = hashlib.sha256(registry.hashed_text(stamp.entries)).digest()
    return read_response(stamp.response, digest, trusted, nonce)


def read_response(
    reply: bytes, digest: bytes, trusted: Sequence[x509.Certificate], nonce: int | None = None
) -> Timestamp:
    try:
        response = decode_reply(reply)
        if response.status != rfc3161.PKIStatus.GRANTED:
            said = " ".join(response.status_string)[:200]
            raise FedsealError(f"The authority refused, with status {response.status}: {said!r}.")
        signed = response.tst_info
        if signed.message_imprint.message != digest or nonce not in (None, signed.nonce):
            raise FedsealError("The timestamp is for another registry or another request.")
        if trusted:
            rfc3161.VerifierBuilder(roots=list(trusted)).build().verify(response, digest)
        name = _signer(response)
        return Timestamp(
            signed.gen_time, _accuracy(signed), name.rfc4514_string(), digest.hex(), _in_words(name)
        )
    except FedsealError:
        raise
    except rfc3161.VerificationError:
        raise FedsealError(
            "The timestamp is altered, or its signer does not lead back to a root certificate "
            "that was given."
        ) from None
    except Exception as error:  # the parser's errors share no base class
        raise FedsealError(f"That is no RFC 3161 timestamp ({first_line(error)}).") from None


def _accuracy(signed: rfc3161.TimeStampTokenInfo) -> timedelta:
    if not (stated := signed.accuracy):
        return timedelta()
    return timedelta(0, stated.seconds or 0, stated.micros or 0, stated.millis or 0)


def _signer(response: rfc3161.TimeStampResponse) -> x509.Name:
    (signer,) = response.signed_data.signer_infos
    for certificate in map(x509.load_der_x509_certificate, response.signed_data.certificates):
        if (certificate.issuer, certificate.serial_number) == (signer.issuer, signer.serial_number):
            return certificate.subject
    raise FedsealError("The timestamp does not hold its signer's certificate.")


def _in_words(name: x509.Name) -> str:
    kinds = x509.NameOID.COMMON_NAME, x509.NameOID.ORGANIZATION_NAME
    parts = [part for kind in kinds for part in name.get_attributes_for_oid(kind)] or list(name)
    return ", ".join(dict.fromkeys(str(part.value) for part in parts))


class Dates:
    """A registry's timestamps, as far as the arbiter's certificates bear them out."""

    def __init__(self, registry: Registry, trusted: Sequence[x509.Certificate]) -> None:
        self._accepted: list[tuple[int, Timestamp]] = []
        self.problems: list[str] = []
        for stamp in registry.stamps or ():
            try:
                if not trusted:
                    raise FedsealError("No authority's certificate was given, with --certificates.")
                self._accepted.append((stamp.entries, read_stamp(stamp, registry, trusted)))
            except FedsealError as error:
                self.problems.append(f"A timestamp was not accepted. {error}")

    def of(self, position: int) -> Timestamp | None:
        """The earliest that covers the registry up to this entry."""
        covering = (found for entries, found in self._accepted if entries >= position)
        return min(covering, key=lambda found: found.time, default=None)
