"""Experiment files and run directories of earlier releases."""

import shutil

import pytest
from support import ROOT, run

import fedseal
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.loading import load_experiment


@pytest.fixture
def old(tmp_path):
    return RunDirectory(shutil.copytree(ROOT / "tests/stored/v1/robwe", tmp_path / "run"))


def test_a_run_that_asked_for_cuda_graphs_goes_on_with_the_batched_engine(old):
    text = old.experiment_file.read_text()
    old.experiment_file.write_text(text.replace('engine = "auto"', 'engine = "graphs"'))
    settings = old.experiment()
    assert settings.engine == "batched"
    more = {"federation.rounds": 5}
    assert run(old.path, more, base=settings.model_dump(mode="json"), resume=True)["rounds"] == 5
    with pytest.raises(fedseal.FedsealError, match="batched"):
        load_experiment({"engine": "graphs"})


def test_python_reports_a_run_whose_attacks_lack_false_claims(old, tmp_path):
    untouched = '{"accuracy": 0.9, "verified": true, "p_value": 1e-30, "match_rate": 1.0}'
    old.attacks_file.write_text(
        f'{{"version": 1, "client": 0, "untouched": {untouched}, "attacks": [], "wins": []}}'
    )
    assert old.summary()["fingerprints"] is False
    assert fedseal.report(str(old.path)) == old.report_file
    assert "2 of 2 clients" in old.report_file.read_text(encoding="utf-8")
    with pytest.raises(fedseal.FedsealError, match="web page"):
        fedseal.report([old.path], old.key(0))
    with pytest.raises(fedseal.FedsealError, match="needs a run"):
        fedseal.report([])
