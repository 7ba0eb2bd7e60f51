"""The cryptography alone, with each party cheating in turn."""

import random
import secrets

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedseal.parcels import protocol
from fedseal.parcels.protocol import BLOCKS, IDENTITY, Choice, G, H, add, number_of, times
from fedseal.parcels.recovery import DOUBTFUL_BITS, recover_number

CONTEXT = bytes(32)
OF_ORDER_EIGHT = bytes.fromhex("c7176a703d4dd84fba3c0b760d10670f2a2053fa2c39ccc64ec7fd7792ac037a")


@pytest.fixture(scope="module")
def honest():
    choice = Choice.of(secrets.token_bytes(32))
    return choice, *choice.commit(CONTEXT)


def test_the_constants_are_those_of_stored_requests():
    assert G.hex() == "58" + "66" * 31
    assert H.hex() == "4137c05311f9b8724aeef5c1cfb310a2765ea4ea24c3118a14ac2c8bec19e3c1"
    assert add(times(protocol.ORDER - 1, H), H) == IDENTITY


def test_the_recipient_gets_the_key_of_its_own_version_and_no_other(honest):
    choice, points, proof = honest
    assert protocol.is_sound(points, choice.scalar_sum, proof, CONTEXT)
    sender, shares, master, keys = protocol.send(points, CONTEXT)
    own_master, own = choice.receive(sender, shares, CONTEXT)
    assert own_master == master and len(set(keys)) == 2 * BLOCKS
    assert own == [keys[2 * block + bit] for block, bit in enumerate(choice.bits)]
    greedy = Choice([1 - choice.bits[0], *choice.bits[1:]], choice.scalars)
    assert not set(greedy.receive(sender, shares, CONTEXT)[1]) & set(keys)
    assert not set(choice.receive(sender, shares, b"another request")[1]) & set(keys)


def test_a_recipient_who_spoils_one_point_opens_nothing(honest):
    choice = honest[0]
    spoiler = Choice([*choice.bits[:5], 2**100 + 7, *choice.bits[6:]], choice.scalars)
    points, proof = spoiler.commit(CONTEXT)
    assert protocol.is_sound(points, choice.scalar_sum, proof, CONTEXT)  # the keeper cannot tell
    sender, shares, master, keys = protocol.send(points, CONTEXT)
    for bit in (0, 1):
        attempt = Choice([*choice.bits[:5], bit, *choice.bits[6:]], choice.scalars)
        own_master, own = attempt.receive(sender, shares, CONTEXT)
        assert own_master != master and not set(own) & set(keys)


def test_equal_points_get_different_keys():
    points = Choice([1] * BLOCKS, [5] * BLOCKS).commit(CONTEXT)[0]
    assert len(set(protocol.send(points, CONTEXT)[3])) == 2 * BLOCKS


def test_a_request_must_add_up_to_a_number_that_its_maker_knows(honest):
    choice, points, proof = honest
    assert not protocol.is_sound(points, bytes(32), proof, CONTEXT)
    assert not protocol.is_sound(points, choice.scalar_sum, proof, b"another name")
    assert not protocol.is_sound(points[::-1], choice.scalar_sum, proof, CONTEXT)
    assert not protocol.is_sound(points, choice.scalar_sum, bytes(64), CONTEXT)
    for bad in (IDENTITY, OF_ORDER_EIGHT, add(points[0], OF_ORDER_EIGHT), b"\x02" + bytes(31)):
        assert not protocol.is_sound([bad, *points[1:]], choice.scalar_sum, proof, CONTEXT)


@settings(max_examples=15)
@given(
    st.dictionaries(st.integers(0, BLOCKS - 1), st.integers(0, 1), min_size=1), st.integers(1, 9)
)
def test_only_the_true_count_can_be_disclosed(honest, readings, lie):
    choice, points, _ = honest
    matches, proof = choice.matches(readings), choice.disclose(readings, CONTEXT)
    assert protocol.is_disclosure(points, readings, matches, proof, CONTEXT)
    assert not protocol.is_disclosure(points, readings, matches + lie, proof, CONTEXT)
    assert not protocol.is_disclosure(points, readings, matches - lie, proof, CONTEXT)
    assert not protocol.is_disclosure(points, readings, matches, proof, b"another hearing")
    opposite = {block: 1 - bit for block, bit in readings.items()}
    assert not protocol.is_disclosure(points, opposite, len(readings) - matches, proof, CONTEXT)


@settings(max_examples=10)
@given(st.integers(0, 2**BLOCKS - 1), st.sets(st.integers(0, 13)), st.randoms(use_true_random=True))
def test_a_number_is_found_whichever_doubtful_bits_are_wrong(number, wrong, draw):
    blocks = draw.sample(range(BLOCKS), BLOCKS)
    odds = [0.0] * BLOCKS
    for rank, block in enumerate(blocks):
        odds[block] = (rank + 1) * (1 if (number >> block & 1) != (rank in wrong) else -1)
    assert recover_number(odds, times(number, H)) == number


@pytest.mark.parametrize("wrong", [DOUBTFUL_BITS, DOUBTFUL_BITS + 1])
def test_the_search_reaches_exactly_as_far_as_it_says(wrong):
    bits = [random.getrandbits(1) for _ in range(BLOCKS)]
    odds = [(block + 1) * (1 if bit != (block < wrong) else -1) for block, bit in enumerate(bits)]
    found = recover_number(odds, times(number_of(bits), H))
    assert found == (number_of(bits) if wrong == DOUBTFUL_BITS else None)
