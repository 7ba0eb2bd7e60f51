import pytest
from support import cli, run

import fedseal
from fedseal.simulation.attacks import leaking

SMALL = {"fingerprint.enabled": True, "model.name": "mlp", "model.width": 64}


@pytest.mark.slow
def test_fingerprints_alone_are_attacked_and_name_every_leaker(tmp_path, monkeypatch):
    monkeypatch.setattr(leaking, "_TUNING_EXAMPLES", 500)
    run(tmp_path, SMALL, {"scheme.name": "fedavg"})
    only = [attack.name for attack in leaking.ATTACKS]
    results = fedseal.attack(tmp_path, client=1, only=[*only, "overwriting", "distillation"])
    leaks = {(row["attack"], row["strength"]): row["fingerprint"] for row in results["attacks"]}
    assert {name for name, _ in leaks} == {*only, "distillation"}
    assert [win["attack"] for win in results["wins"]] == ["distillation"]
    assert not any(leak["innocents"] for leak in leaks.values())
    assert leaks["averaging many", 10]["share"] == pytest.approx(1 / 4, abs=0.03)


@pytest.mark.slow
def test_a_new_head_removes_the_private_mark_and_not_the_fingerprint(tmp_path):
    run(tmp_path, SMALL)
    assert "lost; traced" in " ".join(cli("attack", tmp_path, "--only", "new head").stdout.split())
