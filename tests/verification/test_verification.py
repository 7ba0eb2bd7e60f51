"""What `verify` counts, and what it says of the result."""

import json

import pytest
from support import ROOT, cli

import fedseal

V1 = ROOT / "tests/stored/v1"


@pytest.mark.parametrize(
    ("scheme", "owner", "counts", "p_value"),
    [
        ("robwe", "client-0", (100, 100, 1), 7.888609052210117e-31),
        ("robwe", "client-1", (47, 100, 1), 0.7579407931963547),
        ("robwe", "server", (200, 200, 2), 1.2446030555721181e-60),
        ("sanitizer", "client-0", (56, 64, 1), 1.9354346235694512e-47),
        ("sanitizer", "client-1", (54, 64, 1), 5.390177727710945e-44),
        ("sanitizer", "server", (55, 64, 1), 1.086333018134184e-45),
    ],
)
def test_version_1_files_give_the_first_releases_numbers(scheme, owner, counts, p_value, tmp_path):
    run = V1 / scheme
    model = fedseal.export(run, 0, tmp_path / "model.safetensors")
    verdict = fedseal.verify(model, run / f"keys/{owner}.key", registry=run / "registry.json")
    assert (verdict.matches, verdict.trials, verdict.tries) == counts
    assert verdict.p_value == pytest.approx(p_value, rel=1e-9, abs=0)
    assert verdict.committed and verdict.conclusive == (p_value < 1e-24)


def test_the_json_keeps_every_released_key():
    run = V1 / "robwe"
    verdict = fedseal.verify(run / "models/global.safetensors", run / "keys/server.key")
    assert " ".join(json.loads(json.dumps(verdict.to_dict()))) == (
        "verified conclusive doubt p_value evidence unit matches trials match_rate tries scheme "
        "client suspect suspect_sha256 key_digest research_key committed registry_digest "
        "institution aligned unfitted_p_value reference_sha256 base base_sha256 base_p_value "
        "shown_by_base slice_match_rate slice_p_value contributors wdr wdr_bare wdr_decoy "
        "wdr_own_trigger remarks notes threshold conclusive_threshold"
    )


def test_the_report_repeats_no_digest_that_nobody_gave(tmp_path):
    run, report = V1 / "robwe", tmp_path / "report.txt"
    options = ["--key", run / "keys/server.key", "--registry", run / "registry.json"]
    cli("verify", run / "models/global.safetensors", *options, "--report", report)
    assert "--digest" not in report.read_text() and "age is unproven" in report.read_text()


def test_a_suspects_name_cannot_add_a_line_to_the_report(tmp_path):
    run, report = V1 / "robwe", tmp_path / "report.txt"
    suspect = tmp_path / "a & b\nVERIFIED: c.safetensors"
    suspect.write_bytes((run / "models/global.safetensors").read_bytes())
    result = cli("verify", suspect, "--key", run / "keys/client-1.key", "--report", report)
    assert result.exit_code == 1
    assert "a & b" in report.read_text() and "\nVERIFIED" not in report.read_text()
