"""The cryptography of a parcel: commitments to bits, oblivious transfer and two proofs.

docs/reference/protocol.md writes it out. The group is Ed25519's of prime order, and all of its
operations are libsodium's. `context` is always a hash of the request that a value belongs to.
Stored requests and parcels depend on each byte of this: a change needs a new format version.
"""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

from nacl import bindings as sodium

BLOCKS = 248
"""The bits of a recipient's number. It stays below the group's order, so that no two collide."""
ORDER = 2**252 + 27742317777372353535851937790883648493
IDENTITY = (1).to_bytes(32, "little")
G = sodium.crypto_scalarmult_ed25519_base_noclamp((1).to_bytes(32, "little"))
H = sodium.crypto_core_ed25519_from_uniform(hashlib.sha256(b"fedseal parcel 1: H").digest())

Point = bytes
Readings = dict[int, int]
"""A bit for each of some blocks."""
add, subtract = sodium.crypto_core_ed25519_add, sodium.crypto_core_ed25519_sub
is_valid = sodium.crypto_core_ed25519_is_valid_point


def times(scalar: int, point: Point) -> Point:
    if scalar % ORDER == 0 or point == IDENTITY:  # libsodium refuses both
        return IDENTITY
    return sodium.crypto_scalarmult_ed25519_noclamp(_encoded(scalar), point)


@dataclass(frozen=True)
class Choice:
    """What the recipient keeps secret: its bits, and the scalars that hide them."""

    bits: Sequence[int] = field(repr=False)
    scalars: Sequence[int] = field(repr=False)

    @classmethod
    def of(cls, seed: bytes) -> "Choice":
        bits = [_hash("bit", seed, block)[0] & 1 for block in range(BLOCKS)]
        return cls(bits, [_scalar("scalar", seed, block) for block in range(BLOCKS)])

    @property
    def scalar_sum(self) -> bytes:
        return _encoded(number_of(self.scalars))

    def commit(self, context: bytes) -> tuple[list[Point], bytes]:
        """A point for each bit, and the proof of knowing the number that they add up to."""
        points = [add(times(x, G), times(bit, H)) for x, bit in zip(self.scalars, self.bits)]
        return points, _prove(number_of(self.bits), H, _hash("number", context, *points))

    def receive(
        self, sender: Point, shares: Sequence[bytes], context: bytes
    ) -> tuple[bytes, list[bytes]]:
        """The master key, and the key of the chosen version of each block."""
        seeds = [
            _hash("transfer", context, sender, block, bit, times(x, sender))
            for block, (x, bit) in enumerate(zip(self.scalars, self.bits))
        ]
        own = [shares[2 * block + bit] for block, bit in enumerate(self.bits)]
        master = _hash("master", *map(_masked, own, seeds))
        return master, [_hash("block", master, seed) for seed in seeds]

    def matches(self, readings: Readings) -> int:
        return sum(self.bits[block] == bit for block, bit in readings.items())

    def disclose(self, readings: Readings, context: bytes) -> bytes:
        """A proof of how many of the readings are right, which shows nothing more."""
        scalar = sum(self.scalars[block] * (1 if bit else -1) for block, bit in readings.items())
        return _prove(scalar, G, _hash("disclosure", context))


def number_of(digits: Sequence[int]) -> int:
    return sum(digit << place for place, digit in enumerate(digits))


def number_point(points: Sequence[Point], scalar_sum: bytes) -> Point:
    """The recipient's number times H."""
    total = reduce(lambda high, low: add(add(high, high), low), reversed(points))
    return subtract(total, times(int.from_bytes(scalar_sum, "little"), G))


def is_sound(points: Sequence[Point], scalar_sum: bytes, proof: bytes, context: bytes) -> bool:
    """Whether the points are valid, and add up to a number that their maker knows."""
    if len(points) != BLOCKS or not all(map(is_valid, points)):
        return False
    return _holds(proof, number_point(points, scalar_sum), H, _hash("number", context, *points))


def send(points: Sequence[Point], context: bytes) -> tuple[Point, list[bytes], bytes, list[bytes]]:
    """The keeper's point, the masked shares, the master key, and the keys of the versions.

    Version b of block j has the place 2j + b. Both messages of a transfer hold the same share of
    the master key, so whoever can open neither version of one block opens nothing.
    """
    r = _random_scalar()
    sender, shift = times(r, G), times(r, H)
    seeds = []
    for block, point in enumerate(points):
        shared = times(r, point)
        for bit, own in enumerate((shared, subtract(shared, shift))):
            seeds.append(_hash("transfer", context, sender, block, bit, own))
    shares = [secrets.token_bytes(32) for _ in points]
    masked = [_masked(shares[place // 2], seed) for place, seed in enumerate(seeds)]
    master = _hash("master", *shares)
    return sender, masked, master, [_hash("block", master, seed) for seed in seeds]


def is_disclosure(
    points: Sequence[Point], readings: Readings, matches: int, proof: bytes, context: bytes
) -> bool:
    """P commits to 1 where a reading of 1 is right, and H - P where a reading of 0 is."""
    terms = (
        points[block] if bit else subtract(H, points[block]) for block, bit in readings.items()
    )
    rest = subtract(reduce(add, terms, IDENTITY), times(matches, H))
    return _holds(proof, rest, G, _hash("disclosure", context))


def _prove(secret: int, base: Point, context: bytes) -> bytes:
    """Schnorr's proof of knowing the secret in secret * base."""
    nonce = _random_scalar()
    challenge = _scalar("proof", context, base, times(secret, base), times(nonce, base))
    return _encoded(challenge) + _encoded(nonce + challenge * secret)


def _holds(proof: bytes, public: Point, base: Point, context: bytes) -> bool:
    challenge, response = (int.from_bytes(half, "little") for half in (proof[:32], proof[32:]))
    nonce_point = subtract(times(response, base), times(challenge, public))
    return response < ORDER and challenge == _scalar("proof", context, base, public, nonce_point)


def _hash(label: str, *parts: bytes | int, length: int = 32) -> bytes:
    """Each part follows its length, so that no two lists of parts give the same input."""
    plain = [part.to_bytes(2) if isinstance(part, int) else part for part in parts]
    framed = (len(part).to_bytes(4) + part for part in (label.encode(), *plain))
    return hashlib.shake_256(b"fedseal parcel 1" + b"".join(framed)).digest(length)


def _scalar(label: str, *parts: bytes | int) -> int:
    return int.from_bytes(_hash(label, *parts, length=64), "little") % ORDER


def _random_scalar() -> int:
    return _scalar("random", secrets.token_bytes(32))


def _encoded(scalar: int) -> bytes:
    return (scalar % ORDER).to_bytes(32, "little")


def _masked(share: bytes, seed: bytes) -> bytes:
    return (int.from_bytes(share) ^ int.from_bytes(_hash("share", seed))).to_bytes(32)
