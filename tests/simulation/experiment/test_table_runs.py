"""From a folder of CSV files to a verified model that takes the user's own columns."""

import pandas as pd
import pytest
import torch
from support import ROOT, cli, key, run, summary_of
from table_support import patients, save_sites
from torch import nn

import fedseal
from fedseal import FedsealError

TRAINED, UNSEEN = patients()[::2], patients()[1::2]
SHORT = {"federation.rounds": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    result = cli(
        "run", save_sites(root / "sites", TRAINED), "--label", "outcome", "--out", root / "run"
    )
    assert result.exit_code == 0, result.output
    fedseal.export(root / "run", 0, root / "run/own.safetensors")
    return root / "run"


@pytest.fixture
def model(folder):
    return folder / "own.safetensors"


def test_one_command_trains_and_verifies(folder, model):
    rows = summary_of(folder)["clients"]
    assert [(row["source"], row["verified"]) for row in rows] == [
        (name, True) for name in ("east", "north", "south")
    ]
    assert fedseal.verify(model, key(folder)).conclusive
    assert not fedseal.verify(model, key(folder, 1))


def test_the_exported_model_and_its_copies_take_raw_columns_in_any_order(model, tmp_path):
    fedseal.issue(model, to=["north"], keys=tmp_path / "keeper", out=tmp_path / "copies")
    for file in (model, tmp_path / "copies/north/own.safetensors"):
        found = fedseal.predict(file, UNSEEN.drop(columns="outcome").iloc[:, ::-1])
        assert (found["predicted outcome"] == UNSEEN.outcome).mean() > 0.88
        assert ((found["p(benign)"] > 0.5) == (found["predicted outcome"] == "benign")).all()


def test_predictions_are_written_as_the_table_was_and_text_stays_text(model, tmp_path):
    table, out = tmp_path / "new.csv", tmp_path / "out.csv"
    UNSEEN.assign(note="=1+1").to_csv(table, sep=";", decimal=",", index=False)
    assert cli("predict", model, table, "--out", out).exit_code == 0
    written, expected = pd.read_csv(out, sep=";", decimal=","), fedseal.predict(model, UNSEEN)
    assert written["p(benign)"].tolist() == pytest.approx(expected["p(benign)"].tolist(), abs=1e-6)
    assert written["patient id"].tolist() == UNSEEN["patient id"].tolist()
    assert set(written.note) == {"'=1+1"}
    assert "exists" in cli("predict", model, table, "--out", table).output


def test_a_table_that_does_not_fit_the_model_is_refused_or_reported(model, caplog):
    with pytest.raises(FedsealError, match="lacks columns that the model takes: 'area'"):
        fedseal.predict(model, UNSEEN.drop(columns="area"))
    with pytest.raises(FedsealError, match=r"'bumpy' .* knows only 'rough', 'smooth'"):
        fedseal.predict(model, UNSEEN.assign(surface="bumpy"))
    with pytest.raises(FedsealError, match="holds no columns"):
        fedseal.predict(ROOT / "tests/stored/v1/robwe/models/global.safetensors", UNSEEN)
    fedseal.predict(model, UNSEEN.assign(radius=UNSEEN.radius * 10))
    assert "Check the unit" in caplog.text


def test_a_number_is_predicted_in_its_own_unit(tmp_path):
    TRAINED.to_csv(tmp_path / "all.csv", index=False)
    data = {"data": {"source": tmp_path / "all.csv", "label": "area"}}
    assert run(tmp_path / "run", {"federation.rounds": 10}, base=data)["metric"] > 0.6
    found = fedseal.predict(fedseal.export(tmp_path / "run", 0, tmp_path / "own"), UNSEEN)
    assert (found["predicted area"] - UNSEEN.area).abs().median() < 0.2 * UNSEEN.area.median()


def test_a_model_of_ones_own_is_named_again_to_predict(tmp_path):
    net = nn.Sequential(nn.Linear(6, 128), nn.ReLU(), nn.Linear(128, 2))
    data = {"data": {"source": save_sites(tmp_path / "sites", TRAINED), "label": "outcome"}}
    run(tmp_path / "run", SHORT, base=data, model=net)
    own, before = fedseal.export(tmp_path / "run", 0, tmp_path / "own"), net[0].weight.clone()
    with pytest.raises(FedsealError, match="your own model"):
        fedseal.predict(own, UNSEEN)
    found = fedseal.predict(own, UNSEEN, model=net)
    assert (found["predicted outcome"] == UNSEEN.outcome).mean() > 0.8
    assert torch.equal(net[0].weight, before)


def test_a_run_resumes_only_on_the_same_scales(tmp_path):
    data = {"data": {"source": save_sites(tmp_path / "sites", TRAINED), "label": "outcome"}}
    run(tmp_path / "run", {"federation.rounds": 1}, base=data)
    assert run(tmp_path / "run", {"federation.rounds": 2}, base=data, resume=True)["accuracy"] > 0.6
    save_sites(tmp_path / "sites", TRAINED.assign(area=TRAINED.area * 2))
    with pytest.raises(FedsealError, match="a table's columns"):
        run(tmp_path / "run", SHORT, base=data, resume=True)


def test_a_stored_model_predicts_what_it_did():
    stored = ROOT / "tests/stored/table-v1"
    expected = pd.read_csv(stored / "predictions.csv")
    found = fedseal.predict(stored / "model.safetensors", expected.iloc[:, :6])
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-5)


def test_without_a_column_the_error_lists_them(tmp_path):
    result = cli("run", save_sites(tmp_path / "sites", TRAINED), "--out", tmp_path / "run")
    assert result.exit_code == 2 and "--label" in result.output and "'outcome'" in result.output
    assert not (tmp_path / "run").exists()
