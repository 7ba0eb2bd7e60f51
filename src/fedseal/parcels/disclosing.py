"""`disclose`: an accused shows how many of a claim's readings are right, and nothing more.

The number itself stays secret, since a keeper who learnt it could stage a leak that is proved.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from fedseal.errors import FedsealError
from fedseal.parcels import protocol
from fedseal.parcels.documents import MAX_DISCLOSURES, Disclosure, SignedRequest
from fedseal.parcels.protocol import BLOCKS, Readings
from fedseal.parcels.secret_file import holding
from fedseal.storage import File, as_path, starts_with, write_document

FEWEST_READINGS = 24
"""Fewer could be luck even if all were right."""
_MASK_BYTES, _CHECK_BYTES = BLOCKS // 8, 4


@dataclass(frozen=True)
class Disclosed:
    """What `disclose` wrote."""

    file: Path
    """The disclosure, which goes to the arbiter."""
    matches: int
    """How many of the claim's readings equal your bits. Guessing gets about half."""
    readings: int
    """How many bits the claim read."""


def disclose(secret: File, readings: str, out: File) -> Disclosed:
    """Answers a claim of a leak, which convicts or clears you. Your number stays secret.

    Args:
        secret: The secret of the request that the claim names.
        readings: The bits that the claim read from the suspect, as the finding prints them.
        out: Where the disclosure goes. Only an earlier disclosure is replaced.

    Returns:
        The file, and how many of the readings are right.

    Raises:
        FedsealError: The readings are mistyped or belong to another request, or the request has
            answered too many claims.
    """
    path, file = as_path(secret), as_path(out)
    if file.exists() and not starts_with(file, '{\n"format":"fedseal-disclosure"'):
        raise FedsealError(f"{file} exists and is not a disclosure. Choose another name.")
    with holding(path) as own:
        bits = readings_from(readings, own.request)
        text = readings_text(bits, own.request)
        answered = tuple(dict.fromkeys([*own.disclosed, text]))
        if len(answered) > MAX_DISCLOSURES:
            raise FedsealError(
                f"This request has answered {MAX_DISCLOSURES} other claims. More answers would "
                "help the keeper to guess its bits, so show the arbiter those findings instead."
            )
        own.model_copy(update={"disclosed": answered}).save(path)
    choice = own.choice
    draft = Disclosure(
        request=own.request.digest,
        readings=text,
        matches=choice.matches(bits),
        earlier=answered.index(text),
        note=own.note,
    )
    proved = draft.model_copy(update={"proof": choice.disclose(bits, draft.context)})
    write_document(file, proved.plain())
    return Disclosed(file, proved.matches, len(bits))


def is_genuine(disclosure: Disclosure, request: SignedRequest) -> bool:
    """Only whoever made the request can make a disclosure that passes, and only a true one."""
    bits = readings_from(disclosure.readings, request)
    return protocol.is_disclosure(
        request.each_point, bits, disclosure.matches, disclosure.proof, disclosure.context
    )


def readings_text(readings: Readings, request: SignedRequest) -> str:
    """Which blocks were read, their bits, and a checksum that also covers the request."""
    read = sum(1 << block for block in readings)
    ones = sum(bit << block for block, bit in readings.items())
    content = read.to_bytes(_MASK_BYTES, "little") + ones.to_bytes(_MASK_BYTES, "little")
    return (content + hashlib.sha256(request.digest + content).digest()[:_CHECK_BYTES]).hex()


def readings_from(text: str, request: SignedRequest) -> Readings:
    typed = "".join(text.lower().split())
    try:
        content = bytes.fromhex(typed)
    except ValueError:
        content = b""
    read = int.from_bytes(content[:_MASK_BYTES], "little")
    ones = int.from_bytes(content[_MASK_BYTES : 2 * _MASK_BYTES], "little")
    readings = {block: ones >> block & 1 for block in range(BLOCKS) if read >> block & 1}
    if readings_text(readings, request) != typed:
        raise FedsealError("The readings are mistyped, or belong to another request.")
    if len(readings) < FEWEST_READINGS:
        raise FedsealError(f"A claim must read {FEWEST_READINGS} bits or more to be answered.")
    return readings
