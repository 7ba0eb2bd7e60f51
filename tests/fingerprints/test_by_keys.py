"""Keys name a leaker only where each client's model carries its own mark alone."""

import pytest
import torch
from support import ROOT, cli, run

import fedseal
from fedseal import CannotCheck
from fedseal.registry.keys import Key, public_key
from fedseal.watermarks.placement import private_mark

V1 = ROOT / "tests/stored/v1"


def test_sanitizers_keys_name_nobody_and_send_no_query(tmp_path):
    suspect = fedseal.export(V1 / "sanitizer", 0, tmp_path / "suspect.safetensors")
    assert fedseal.verify(suspect, V1 / "sanitizer/keys/client-1.key")
    result = cli("trace", suspect, "--keys", V1 / "sanitizer/keys")
    assert result.exit_code == 2 and "fedseal issue" in result.output
    queries = []
    with pytest.raises(CannotCheck, match="cannot name a leaker"):
        fedseal.trace(queries.append, V1 / "sanitizer")
    assert not queries


def test_fediprs_keys_name_nobody_even_if_only_one_is_given(tmp_path):
    run(tmp_path, {"scheme.name": "fedipr", "federation.clients": 1})
    with pytest.raises(CannotCheck, match="cannot name a leaker"):
        fedseal.trace(tmp_path / "models/global.safetensors", tmp_path / "keys")


@pytest.mark.parametrize("scheme", ["robwe", "somebody else's"])
def test_several_keys_are_colluders_only_under_a_scheme_with_private_models(tmp_path, scheme):
    torch.manual_seed(0)
    weights, marks = {"a.weight": torch.randn(20, 50), "b.weight": torch.randn(20, 50)}, []
    for client, layer in enumerate(weights):
        secret = bytes([client]) * 32
        marks.append(private_mark(secret, {layer: (20, 50)}, 64, 2))
        facts = {"client": client, "secret": secret, "federation": public_key(bytes(32))}
        Key(scheme=scheme, mark=marks[-1], **facts).save(tmp_path / f"client-{client}.key")
    marks[0].project_in_place(weights)
    assert fedseal.trace(weights, tmp_path).recipients == ("client-0",)
    marks[1].project_in_place(weights)
    if scheme == "robwe":
        assert fedseal.trace(weights, tmp_path).recipients == ("client-0", "client-1")
    else:
        with pytest.raises(CannotCheck, match="name no leaker"):
            fedseal.trace(weights, tmp_path)
