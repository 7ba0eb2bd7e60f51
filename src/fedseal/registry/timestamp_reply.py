"""Decoding an authority's reply whose sets are not sorted, as DigiCert's and others' are not."""

from collections.abc import Sequence
from typing import Any, cast

import rfc3161_client as rfc3161
from asn1crypto import parser

# The first byte of each value on the way from the reply to a set (RFC 5652).
_SEQUENCE, _SET, _TAGGED = b"\x30", b"\x31", b"\xa0"
_SIGNED_DATA = (_SEQUENCE, _TAGGED, _SEQUENCE)
_CERTIFICATES = (*_SIGNED_DATA, _TAGGED)
_SIGNED_ATTRIBUTES = (*_SIGNED_DATA, _SET, _SEQUENCE, _TAGGED)


def decode_reply(reply: bytes) -> rfc3161.TimeStampResponse:
    return cast(rfc3161.TimeStampResponse, _Reply(reply))


class _Reply:
    """Its fields are read from a sorted copy, and its signature is checked on the bytes as sent.

    The library's parser refuses an unsorted set, and a signature covers the attributes' order.
    """

    def __init__(self, reply: bytes) -> None:
        self._sent = reply
        in_order = _sorted_at(_sorted_at(reply, _CERTIFICATES), _SIGNED_ATTRIBUTES)
        self._decoded = rfc3161.decode_timestamp_response(in_order)

    def time_stamp_token(self) -> bytes:
        return _members(self._sent)[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoded, name)


def _sorted_at(value: bytes, path: Sequence[bytes]) -> bytes:
    """Sorts the set that the path leads to, if there is one. No length changes."""
    members = _members(value)
    if not path:
        members.sort()
    elif inner := [place for place, member in enumerate(members) if member.startswith(path[0])]:
        members[inner[-1]] = _sorted_at(members[inner[-1]], path[1:])
    return parser.parse(value)[3] + b"".join(members)


def _members(value: bytes) -> list[bytes]:
    contents, members = parser.parse(value, strict=True)[4], []
    while contents:
        length = parser.peek(contents)
        members.append(contents[:length])
        contents = contents[length:]
    return members
