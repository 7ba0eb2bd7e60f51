"""Keys and registries: as they travel, as they are damaged, and as they are forged."""

import json
import quopri
import shutil
import textwrap
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import cli, key, summary_of

import fedseal
from fedseal import CannotCheck
from fedseal.registry import keys
from fedseal.registry.commitments import Commitment
from fedseal.registry.keys import Secrets, load_key
from fedseal.registry.registry import load_registry

TRAVELS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "wrapped at 72": lambda text: textwrap.fill(text, 72, break_on_hyphens=False).encode(),
    "indented": lambda text: textwrap.indent(text, "\t").encode() + b"\n\n",
    "quoted-printable": lambda text: quopri.decodestring(quopri.encodestring(text.encode())),
    "reformatted": lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True).encode(),
}


@pytest.mark.parametrize("travel", TRAVELS.values(), ids=TRAVELS)
def test_a_key_and_a_registry_read_after_windows_or_mail(robwe, sanitizer, tmp_path, travel):
    for run in (robwe, sanitizer):
        for file, load in ((key(run), load_key), (run / "registry.json", load_registry)):
            (tmp_path / "copy").write_bytes(travel(file.read_text()))
            assert load(tmp_path / "copy") == load(file)


def mutated(content, data):
    start = data.draw(st.integers(0, len(content) - 1))
    end = start + data.draw(st.sampled_from([0, 1, 2, 70, len(content)]))
    put = data.draw(st.binary(max_size=2) | st.text('09aZ"{}[],:-e \n', max_size=3).map(str.encode))
    return content[:start] + put + content[end:]


@pytest.mark.slow
@settings(max_examples=300)
@given(data=st.data(), victim=st.sampled_from(["key", "registry"]), client=st.sampled_from([0, 1]))
def test_a_mutated_file_is_refused_or_gives_the_same_verdict(robwe, tmp_path, data, victim, client):
    weights = load_file(robwe / "client-0.safetensors")
    files = {"key": key(robwe, client), "registry": robwe / "registry.json"}
    expected = fedseal.verify(weights, **files)
    (tmp_path / "copy").write_bytes(mutated(files[victim].read_bytes(), data))
    with suppress(CannotCheck):
        assert fedseal.verify(weights, **files | {victim: tmp_path / "copy"}) == expected


def rewritten(source, target, change, checksum=False):
    content = json.loads(source.read_text())
    change(content)
    if checksum:
        del content["checksum"]
        content["checksum"] = keys._checksum(content)
    target.write_text(json.dumps(content))
    return target


@pytest.mark.parametrize(
    ("change", "checksum", "message"),
    [
        (lambda k: k.update(client=1), False, "damaged"),
        (lambda k: k.update(version=2), False, "Upgrade fedseal"),
        (lambda k: k.update(padding="x" * (17 << 20)), False, "limit is 16 MB"),
        (lambda k: k["mark"]["segments"][0].update(bits=10**9), True, "4096"),
        (lambda k: k["mark"]["segments"][0].update(shape=[10**6, 10**6]), True, "past the limit"),
        (lambda k: k.update(secret=k["secret"][:-4]), True, "damaged: secret"),
    ],
)
def test_a_bad_key_is_never_a_verdict(robwe, tmp_path, change, checksum, message):
    file = rewritten(key(robwe), tmp_path / "own.key", change, checksum)
    result = cli("verify", robwe / "client-0.safetensors", "--key", file)
    assert result.exit_code == 2 and message in result.output
    assert json.loads(key(robwe).read_text())["secret"][:20] not in result.output


def test_the_registry_dates_a_key(robwe, sanitizer):
    model, digest = robwe / "client-0.safetensors", summary_of(robwe)["registry_digest"]
    dated = fedseal.verify(model, key(robwe), registry=robwe / "registry.json", digest=digest)
    assert dated and dated.committed and "unproven" not in str(dated)
    assert "age is unproven" in str(fedseal.verify(model, key(robwe)))
    foreign = fedseal.verify(model, key(robwe), registry=sanitizer / "registry.json")
    assert foreign.match_rate == 1 and not foreign
    with pytest.raises(CannotCheck, match="digest"):
        fedseal.verify(model, key(robwe), registry=sanitizer / "registry.json", digest=digest)


def test_a_late_key_cannot_be_slipped_into_the_registry(robwe, tmp_path):
    late = load_key(key(robwe)).model_copy(update={"secret": Secrets(None).of(0)})
    model = robwe / "client-0.safetensors"
    assert fedseal.verify(model, late)
    assert not fedseal.verify(model, late, registry=robwe / "registry.json")

    def slip_in(registry):
        registry["commitments"].append(Commitment.to(late).plain())

    altered = rewritten(robwe / "registry.json", tmp_path / "registry.json", slip_in)
    with pytest.raises(CannotCheck, match="altered"):
        fedseal.verify(model, late, registry=altered)


def test_a_research_key_says_so(robwe):
    verdict = fedseal.verify(robwe / "client-0.safetensors", key(robwe))
    assert verdict.research_key and "research key" in str(verdict)
    assert verdict.verified and verdict.p_value < 1e-24 and not verdict.conclusive


def test_no_secret_is_in_anything_public(robwe, tmp_path):
    report, own = tmp_path / "arbiter.txt", json.loads(key(robwe).read_text())
    options = ["--key", key(robwe), "--registry", robwe / "registry.json", "--report", report]
    shown = cli("verify", robwe / "client-0.safetensors", *options, "--json").output
    verdict = json.loads(shown)
    for fact in ("suspect_sha256", "key_digest", "registry_digest"):
        assert verdict[fact] in report.read_text()
    assert "100 of 100" in report.read_text() and "fedseal verify" in report.read_text()
    files = [report, *(f for f in robwe.iterdir() if f.is_file() and f.suffix != ".safetensors")]
    public = shown + repr(load_key(key(robwe))) + "".join(file.read_text() for file in files)
    loaded = load_key(key(robwe))
    secrets = [own["secret"], own["mark"]["secret"], own["slice"]["secret"], loaded.secret.hex()]
    assert not any(secret in public for secret in secrets)


def test_trace_names_the_leak_among_a_thousand_keys(robwe, tmp_path):
    folder = shutil.copytree(robwe / "keys", tmp_path / "keys")
    own, secrets = load_key(key(robwe)), Secrets(None, 1)
    for client in range(10, 1000):
        mark = type(own.mark)(secret=secrets.of(client), segments=own.mark.segments)
        own.model_copy(update={"client": client, "mark": mark}).save(folder / f"{client}.key")
    leaked = fedseal.export(robwe, 7, tmp_path / "leak.safetensors")
    found = fedseal.trace(leaked, folder)
    assert (found.recipients, found.keys_tried) == (("client-7",), 1000)
    assert found.p_values[0] == pytest.approx(1000 * 0.5**100, rel=1e-9, abs=0)
    assert fedseal.trace(robwe / "models/global.safetensors", robwe / "keys").recipients == ()
