"""What each format version stored still opens. The files in stored/ are never made again."""

import shutil
from pathlib import Path

import pytest
from support import cli, key, summary_of

import fedseal
from fedseal.simulation.experiment.directory import RunDirectory

RUNS = sorted(Path(__file__).parent.glob("stored/v1/*"))
pytestmark = pytest.mark.parametrize("stored", RUNS, ids=lambda p: f"{p.parent.name}-{p.name}")


def test_keys_give_the_verdicts_that_they_gave(stored, tmp_path):
    summary = summary_of(stored)
    dated = {"registry": stored / "registry.json", "digest": summary["registry_digest"]}
    for row in summary["clients"]:
        model = fedseal.export(stored, row["id"], tmp_path / "model.safetensors")
        verdict = fedseal.verify(model, key(stored, row["id"]), **dated)
        assert verdict and verdict.match_rate == row["match_rate"]
        assert verdict.p_value == pytest.approx(row["p_value"], rel=1e-9, abs=0)
        assert (verdict.slice_match_rate, verdict.wdr) == (
            row.get("slice_match_rate"),
            row.get("wdr"),
        )
        assert fedseal.verify(model, key(stored, None), **dated)
    unmarked = "global" if summary["head"] else "undefended"
    assert not fedseal.verify(stored / f"models/{unmarked}.safetensors", key(stored))


@pytest.mark.slow
def test_a_run_is_reported_and_goes_on(stored, tmp_path):
    run = RunDirectory(shutil.copytree(stored, tmp_path / "run"))
    assert cli("report", run.path).exit_code == 0
    before, logged = summary_of(stored), run.metrics()
    more = {"federation.rounds": before["rounds"] + 1}
    after = fedseal.run(run.experiment_file, run.path, overrides=more, resume=True)
    assert run.metrics()[:-1] == logged and after["registry_digest"] == before["registry_digest"]
    assert all(row["verified"] for row in after["clients"])
