"""Timestamps from `openssl ts`, behind a loopback server."""

import base64
import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest
import rfc3161_client
from asn1crypto import tsp
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, cli

import fedseal
from fedseal import FedsealError
from fedseal.registry.entries import Stamp
from fedseal.registry.registry import load_registry
from fedseal.registry.timestamps import Timestamp, load_certificates, read_stamp, request_stamp

V1 = ROOT / "tests/stored/v1/robwe"


@pytest.fixture
def registry(tmp_path):
    shutil.copy(V1 / "registry.json", tmp_path)
    return tmp_path / "registry.json"


def test_a_stamp_is_on_the_published_digest_and_openssl_accepts_it(registry, authority):
    digest = load_registry(registry).digest
    options = ["--authority", authority.url, "--certificates", authority.root, "--json"]
    said = json.loads(cli("stamp", registry, *options).stdout)
    assert (said["digest"], said["authority"]) == (digest, "CN=notary")
    assert abs(datetime.fromisoformat(said["time"]) - datetime.now(UTC)) < timedelta(minutes=30)
    (authority.folder / "reply").write_bytes(load_registry(registry).stamps[0].response)
    assert b"OK" in authority.openssl(f"ts -verify -digest {digest} -in reply -CAfile root.pem")
    model, key = V1 / "models/global.safetensors", V1 / "keys/server.key"
    assert fedseal.verify(model, key, registry=registry, digest=digest)


def test_certificates_may_come_as_a_bundle_from_windows(authorities, tmp_path):
    text = "".join(f"# An authority\n{authority.root.read_text()}" for authority in authorities)
    (tmp_path / "roots.pem").write_text(text, "utf-8-sig", newline="\r\n")
    assert len(load_certificates([tmp_path / "roots.pem"])) == 2


def unsorted(reply, authority, part, is_signed=True):
    """The reply with one of its sets in descending order."""
    signed = tsp.TimeStampResp.load(reply)["time_stamp_token"]["content"]
    (signer,) = signed["signer_infos"]
    members = signed["certificates"] if part == "certificates" else signer["signed_attrs"]
    before, after = members.dump(), b"".join(sorted((m.dump() for m in members), reverse=True))
    after = before[: -len(after)] + after
    if part == "attributes" and is_signed:
        key = serialization.load_pem_private_key(
            (authority.folder / "signer.key").read_bytes(), None
        )
        old, new = signer["signature"].native, b""
        while len(new) != len(old):  # so that no length in the reply changes
            new = key.sign(b"\x31" + after[1:], ec.ECDSA(hashes.SHA256()))
        reply = reply.replace(old, new)
    return reply.replace(before, after)


@pytest.mark.parametrize("part", ["certificates", "attributes"])
def test_a_stamp_with_an_unsorted_set_is_checked(part, registry, authorities):
    authority, stranger = authorities
    own, trusted = load_registry(registry), load_certificates([authority.root])
    stamp, expected = request_stamp(own, authority.url, trusted)
    reply = unsorted(stamp.response, authority, part)
    with pytest.raises(ValueError, match="InvalidSetOrdering"):
        rfc3161_client.decode_timestamp_response(reply)
    assert read_stamp(Stamp(entries=0, response=reply), own, trusted) == expected
    with pytest.raises(FedsealError, match="does not lead back"):
        read_stamp(Stamp(entries=0, response=reply), own, load_certificates([stranger.root]))


def test_attributes_in_another_order_than_was_signed_are_refused(registry, authority):
    authority.alter = lambda reply: (200, unsorted(reply, authority, "attributes", False))
    with pytest.raises(FedsealError, match="altered"):
        fedseal.stamp(registry, authority.url, authority.root)


def test_there_is_no_default_authority(registry):
    assert cli("stamp", registry).exit_code == 2


def test_a_bad_answer_leaves_the_registry_as_it_was(registry, authority, authorities):
    replayed = request_stamp(load_registry(registry), authority.url)[0].response
    for authority.alter, options, message in [
        (lambda reply: (503, reply), [], "HTTP 503"),
        (lambda reply: (302, reply), [], "HTTP 302"),
        (lambda _: (200, b"<html>Log in</html>"), [], "no RFC 3161 timestamp"),
        (lambda reply: (200, reply[:-9]), [], "no RFC 3161 timestamp"),
        (lambda _: (200, bytes.fromhex("30053003020102")), [], "refused"),
        (lambda _: (200, bytes(70_000)), [], "more than 64 kB"),
        (lambda _: (200, replayed), [], "another request"),
        (None, ["--certificates", authorities[1].root], "does not lead back"),
        (None, ["--certificates", registry], "no certificate"),
    ]:
        result = cli("stamp", registry, "--authority", authority.url, *options)
        assert result.exit_code == 2 and message in result.output
        assert registry.read_bytes() == (V1 / "registry.json").read_bytes()


def test_the_authority_gets_its_password_and_no_token(registry, authority, monkeypatch):
    monkeypatch.setenv("FEDSEAL_TOKEN", "the-suspects")
    authority.alter = lambda reply: (401, reply)
    url = authority.url.replace("//", "//me:hunter%402@")
    for typed in (url, url.removeprefix("http://")):
        result = cli("stamp", registry, "--authority", typed)
        assert result.exit_code == 2 and "hunter" not in result.output
    headers = authority.requests[-1][0]
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'me:hunter@2').decode()}"


def test_an_altered_stamp_never_gives_another_date(registry, authority):
    own, trusted = load_registry(registry), load_certificates([authority.root])
    stamp, expected = request_stamp(own, authority.url, trusted)
    signed = stamp.response
    year = f"{expected.time:%Y%m%d%H%M%S}".encode()
    backdated = Stamp(entries=0, response=signed.replace(year, year[:13] + bytes([year[13] ^ 1])))
    assert read_stamp(backdated, own, ()).time != expected.time
    with pytest.raises(FedsealError, match="altered"):
        read_stamp(backdated, own, trusted)
    with pytest.raises(FedsealError, match="another registry"):
        read_stamp(stamp, load_registry(V1.with_name("sanitizer") / "registry.json"), trusted)
    with pytest.raises(FedsealError, match="does not have"):
        read_stamp(Stamp(entries=1, response=signed), own, trusted)

    @settings(max_examples=300)
    @given(st.floats(0, 0.999), st.binary(min_size=1, max_size=1))
    def mutate(place, put):
        at = int(place * len(signed))
        try:
            altered = Stamp(entries=0, response=signed[:at] + put + signed[at + 1 :])
            assert read_stamp(altered, own, trusted) == expected
        except FedsealError:
            return

    mutate()


def test_times_within_their_stated_accuracy_are_not_ordered():
    now, second = datetime.now(UTC), timedelta(seconds=1)
    first, close, later = (Timestamp(now + n * second, second, "", "") for n in (0, 2, 3))
    assert first.is_before(later) and not first.is_before(close) and not later.is_before(first)
