"""Registries, timestamps and claims as they were first written. The files are never made again."""

import pytest
from support import ROOT

import fedseal
from fedseal.disputes.judging import judge
from fedseal.registry.registry import load_registry

V1, STORED = ROOT / "tests/stored/v1", ROOT / "tests/stored/v2/disputes"
FOUNDED = "e4186657e4a2ee68137e6aa04c6b5b59b54e80d134c30d70eda978563baf2445"
LATEST = "f9834796e1b6f30d4b4dedcc87c5b43ac60ae8bdb129f39155df91dd2c4d7909"
STAMPED = "2026-12-27T00:42:36+00:00"


def test_a_registry_with_each_kind_of_entry_keeps_its_digests():
    registry = load_registry(STORED / "registry.json")
    assert (registry.digests[0], registry.digest) == (FOUNDED, LATEST)
    assert [entry.kind for entry in registry.entries] == [
        "join",
        "replace",
        "leave",
        "fingerprints",
    ]
    assert registry.members.clients == [0, 2] and registry.members.names[0] == "Hôpital Nord"
    assert registry.starting_model.name == "small-mlp"


def test_a_late_joiners_key_on_an_adapter_verifies():
    files = STORED / "adapter.safetensors", STORED / "lora.key"
    verdict = fedseal.verify(*files, registry=STORED / "registry.json", digest=LATEST)
    assert verdict.conclusive and (verdict.matches, verdict.institution) == (100, "South clinic")
    assert not fedseal.verify(*files, registry=STORED / "registry.json", digest=FOUNDED)


@pytest.mark.parametrize(
    ("name", "suspect", "dated"),
    [
        ("mark", None, STAMPED),
        ("challenge", V1 / "sanitizer/models/global.safetensors", None),
        ("leak", STORED / "south.safetensors", STAMPED),
    ],
)
def test_a_claim_is_judged_as_it_was(name, suspect, dated, tmp_path):
    suspect = suspect or fedseal.export(V1 / "robwe", 0, tmp_path / "model.safetensors")
    claims, trusted = [STORED / f"{name}.claim"], [STORED / "authority.pem"]
    (found,) = judge(claims, suspect, certificates=trusted).to_dict()["claims"]
    assert found["conclusive"] and found["committed"] and found["same_suspect"]
    assert found["dated"] == dated
    unmarked = "sanitizer/models/undefended" if name == "challenge" else "robwe/models/global"
    assert not judge(claims, V1 / f"{unmarked}.safetensors").verified
