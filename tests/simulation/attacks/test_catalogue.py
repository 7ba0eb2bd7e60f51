import json
import shutil

import pytest
from support import cli

import fedseal
from fedseal.simulation.attacks import leaking
from fedseal.simulation.attacks.catalogue import ATTACKS
from fedseal.simulation.attacks.disguise import TRANSFORMER_DISGUISES


def by_strength(results):
    return {(row["attack"], row["strength"]): row for row in results["attacks"]}


@pytest.mark.slow
def test_what_a_mark_in_weights_survives_and_what_it_does_not(robwe, tmp_path):
    folder = shutil.copytree(robwe, tmp_path / "run")
    results = json.loads(cli("attack", folder, "--json").stdout)
    rows = by_strength(results)
    suited = {name for name in ATTACKS if "queries" not in name} - set(TRANSFORMER_DISGUISES)
    assert {name for name, _ in rows} == suited - {attack.name for attack in leaking.ATTACKS}
    survived = ("pruning", 0.7), ("quantisation", 8), ("overwriting", 1), ("permutation", 10)
    assert all(rows[attack]["verified"] for attack in survived)
    assert rows["fine-tuning", 25]["match_rate"] >= 0.9
    assert rows["permutation", 10]["accuracy"] == pytest.approx(results["untouched"]["accuracy"])
    assert {"new head", "distillation"} <= {win["attack"] for win in results["wins"]}
    assert rows["new head", 10]["slice_match_rate"] == results["untouched"]["slice_match_rate"]
    assert results["forgery"] == {
        "verified_without_registry": True,
        "verified_with_registry": False,
    }
    assert (folder / "attacks.png").exists() and "Wins: " in (folder / "report.html").read_text()


@pytest.mark.slow
def test_what_a_challenge_survives_and_what_it_does_not(sanitizer, tmp_path):
    only = ["quantisation", "permutation", "JPEG on queries", "noise on queries", "distillation"]
    folder = shutil.copytree(sanitizer, tmp_path / "run")
    rows = by_strength(fedseal.attack(folder, only=[*only, "overwriting"]))
    survived = [("quantisation", 8), ("permutation", 10), ("JPEG on queries", 50)]
    assert all(rows[attack]["keys_verified"] == 1 for attack in survived)
    assert rows["noise on queries", 0.05]["verified"] and ("overwriting", 1) in rows
    assert rows["distillation", 3]["keys_verified"] == 0
